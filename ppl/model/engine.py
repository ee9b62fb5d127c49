"""What the evaluator asks of a model: hidden states for batches of token ids, and an LM head."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_logprobs import Head
from ppl.errors import PplError, option
from ppl.model.batches import Batch
from ppl.model.cache import CacheSize
from ppl.model.heads import FusedHead, HeadImpl
from ppl.model.probe import head_matrix


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a model that a result or a run needs. A reference saves these fields under their names."""

    name: str
    dtype: str
    context: int | None
    input_vocabulary: int
    # These four describe the files that it was loaded from. A live model has none.
    model_bytes: int | None = None
    bits_per_weight: float | None = None
    from_gguf: bool = False
    quantization: str | None = None


@dataclass(frozen=True)
class BatchLimits:
    """What the scheduler must know of an engine at this moment. The defaults ask for whole, padded windows."""

    # A forward pass costs as much as this many tokens do.
    pass_tokens: int = 0
    # No batch has inputs on both sides of one of these lengths, nor two inputs above `longest_batched`.
    rope_switches: Sequence[int] = ()
    longest_batched: int = sys.maxsize
    # The longest input that may continue from a KV cache, and the longest that may stand in a packed row.
    longest_cached: int = 0
    longest_packed: int = 0
    # Sharing a longer input than this costs a self-check.
    longest_checked: float = 0
    # The ids of the one prefix that is still in the KV cache, such as a few-shot header.
    cached_prefix: np.ndarray | None = None
    # Its first call may check the cache, and raise a CacheFault.
    cache_size: Callable[[], CacheSize] = CacheSize
    # Why the cache cannot be used, if it has failed.
    cache_fault: str | None = None

    @classmethod
    def of(cls, engines: Sequence["Engine"]) -> "BatchLimits":
        """The limits that suit all of these engines."""
        every = [limits for engine in engines if (limits := engine.limits())] or [cls()]
        least = ("pass_tokens", "longest_batched", "longest_cached", "longest_packed", "longest_checked")
        prefixes = [each.cached_prefix for each in every]

        def cache_size() -> CacheSize:
            return CacheSize(*map(sum, zip(*(astuple(each.cache_size()) for each in every), strict=True)))

        return cls(
            rope_switches=[switch for each in every for switch in each.rope_switches],
            cached_prefix=prefixes[0] if all(np.array_equal(it, prefixes[0]) for it in prefixes) else None,  # type: ignore[arg-type]
            cache_size=cache_size,
            cache_fault=next((each.cache_fault for each in every if each.cache_fault), None),
            **{name: min(getattr(each, name) for each in every) for name in least},
        )


class Engine(ABC):
    """Whatever gives a model's hidden states and its LM head. A new engine needs only the abstract methods."""

    info: ModelInfo
    head: HeadImpl
    device = torch.device("cpu")
    # The op's backend on that device: "torch" or "triton".
    backend = "torch"
    # The dtype of its hidden states, which may be wider than the narrowest that it computes in.
    states_dtype = torch.float32
    # Whether scoring must wait until a whole chunk is tokenized.
    needs_whole_chunks = False
    # For a model that is sharded over processes: joins a forward pass of the others, with no input of its own.
    idle_pass: Callable[[], None] | None = None
    # For an engine that is long in giving its first answer: shows how far it has come, beside the progress bar.
    show_status: Callable[[str], None] = staticmethod(lambda _: None)

    @abstractmethod
    def hidden_states(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        """For each batch in order, the head's input for each of its scored tokens.

        It gets many batches, so that it can choose the order of its loops.
        """

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """What a run folder remembers of the model, as JSON. A run resumes only with the same fingerprint."""

    @property
    def head_device(self) -> torch.device:
        return self.head.weights.weight.device if isinstance(self.head, FusedHead) else self.device

    def limits(self) -> BatchLimits | None:
        """Its present limits. None if it makes no forward passes, and so takes any batch."""
        return BatchLimits()

    def session(self, distributed: bool) -> AbstractContextManager[None]:
        """A context for one pass over a corpus. Nothing that depends on the weights may be kept beyond it."""
        return nullcontext()

    def prepare_chunk(self, number: int, digest: Callable[[], str], windows: int) -> None:  # noqa: B027
        """Called on the tokenizing thread, before a chunk's batches. `digest` covers its ids and windows."""

    def check_length(self, length: int, subject: str, setting: str) -> None:
        """Refuse an input that the model cannot read. `setting` is the option that shortens it."""
        if (context := self.info.context) is not None and length > context:
            raise PplError(
                f"{subject} is above the model's context ({context} tokens). Set {setting} to at most {context}."
            )

    def head_matrix(self) -> Head:
        """The head as a weight and a bias, for a reference."""
        if (head := head_matrix(self.head, self.info.context)) is not None:
            return head
        remedy = f"Try {option('dtype', 'float32')}, or compare" if self.head.rounded_logits else "Compare"
        raise PplError(
            f"{self.info.name} cannot be saved as a reference, since its logits are not the product of its hidden "
            f"states and one matrix. {remedy} it with one model at a time, with both in memory."
        )
