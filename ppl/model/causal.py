"""A model that has been checked to be causal, with the path that scores it."""

import torch
from torch import Tensor, nn

from fused_logprobs import InputError, resolve_backend
from ppl.core.options import dtype_name
from ppl.errors import PplError, not_causal, warn
from ppl.model import live
from ppl.model.checks import Sample
from ppl.model.forward import Forward
from ppl.model.heads import LogitsHead
from ppl.model.prefill import Prefiller
from ppl.model.probe import find_head_impl, find_transform
from ppl.model.sharding import ShardedForward, is_sharded


class CausalModel:
    """A module that has passed the self-check, with the path from its token ids to their figures."""

    # Of the weight files that it was loaded from. A live model has none.
    model_bytes: int | None = None
    bits_per_weight: float | None = None

    def __init__(
        self,
        module: nn.Module,
        name: str,
        backend: str,
        *,
        is_live: bool,
        without_adapter: bool = False,
        as_loaded: bool = False,
    ) -> None:
        """`is_live` means that the caller holds the module too, and may change it between calls.

        `without_adapter` scores the base of a PEFT model, on the weights that the two share.
        `as_loaded` keeps an attention kernel that skips the model's softcap.
        """
        self.module, self.name, self.without_adapter = module, name, without_adapter
        self._wanted_backend, self._is_live, self._as_loaded = backend, is_live, as_loaded
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            raise not_causal(f"{type(module).__name__} is an encoder-decoder model")
        self.context = live.context_length(module, without_adapter)
        self._check(self._new_forward())

    def refresh(self) -> None:
        """Check the model again if its owner has moved it, adapted its head or changed what follows that."""
        forward = self._new_forward()
        # A scale or a bias after the head may be learned, and only a probe shows that it has moved.
        if _layout(forward) != self._layout or (
            self._is_live and find_transform(forward, self._probe_inputs) != self._transform
        ):
            self._check(forward)

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.forward, ShardedForward)

    def states(self, inputs: Tensor) -> Tensor:
        """(batch, time, ...): what its path takes rows of."""
        takes_logits = isinstance(self.path, LogitsHead)
        return self.forward.logits(inputs) if takes_logits else self.forward.head_inputs(inputs)

    def idle_pass(self) -> None:
        """Join a forward pass of the other processes, which need this one's shards."""
        self.forward.logits(self._probe_inputs[:1])

    def _new_forward(self) -> Forward:
        kind = ShardedForward if is_sharded(self.module) else Forward
        return kind(self.module, self.without_adapter, self._as_loaded)

    def check_length(self, length: int, subject: str, setting: str) -> None:
        """RoPE runs past the context, if badly, and a table of positions would crash. `setting` is the remedy."""
        context = live.scaled_context(self.module, self.context)
        if context is None or length <= context:
            return
        problem = f"{subject} is above the model's context ({context} tokens)"
        remedy = f"Set {setting} to at most {context}."
        if not live.has_rope(self.module):
            raise PplError(f"{problem}. {remedy}")
        warn(f"{problem}, past which it may predict far worse. {remedy}")

    def _check(self, forward: Forward) -> None:
        self.device = forward.device
        self.backend = backend_for(self._wanted_backend, forward.device, forward.dtype)
        sample = Sample(forward, self.context)
        sample.check_language_model()
        transform = find_transform(forward, sample.inputs)
        self.path = find_head_impl(forward, sample, transform, self._wanted_backend)
        self.forward = forward
        self.can_batch = not isinstance(self.path, LogitsHead) and sample.survives_batching(self.path)
        self.dtype = dtype_name(min(forward.dtype, sample.coarsest_dtype, key=lambda dtype: dtype.itemsize))
        self.input_vocabulary = live.input_vocabulary(self.module) or self.path.width
        self.rope_switches = live.rope_switches(self.module)
        self.longest_batched = live.longest_batched(self.module)
        self.matrix_size = live.mean_matrix_size(self.module)
        self.prefiller = Prefiller(forward, self.path, self.name, sample.eps, self._longest_continued())
        self._layout, self._probe_inputs, self._transform = _layout(forward), sample.inputs, transform
        forward.release()
        if self.rounded_logits:
            warn(
                f"This head gives only {self.rounded_logits} logits, whose rounding can raise the perplexity. "
                "The signature says so. Load the model in float32 to avoid it."
            )

    def _longest_continued(self) -> int:
        """Prompt tuning brings a cache of its own, and some kinds of RoPE depend on the whole input's length."""
        tuning = getattr(self.module, "active_peft_config", None)
        if not self.can_batch or self.is_sharded or getattr(tuning, "is_prompt_learning", False):
            return 0
        rope = str(getattr(live.text_config(self.module), "rope_parameters", None))
        return min([self.longest_batched, *(self.rope_switches if "longrope" in rope else ())])

    @property
    def rounded_logits(self) -> str | None:
        return None if self.path.logits_dtype is torch.float32 else dtype_name(self.path.logits_dtype)


def backend_for(wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    try:
        return resolve_backend(wanted, device, dtype if dtype.itemsize <= 4 else torch.float32)
    except InputError as error:
        raise PplError(str(error)) from error


def _layout(forward: Forward) -> tuple[object, ...]:
    """The facts that decide a model's path, as far as they can be read without running it."""
    weight = getattr(forward.head, "weight", None)
    facts = (type(weight), getattr(weight, "shape", None), forward.has_plain_head, type(forward))
    return (forward.head, *facts, vars(forward.model).get("forward"), forward.device, forward.dtype)
