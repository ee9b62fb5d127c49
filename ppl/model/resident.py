"""The engine of a model that is held whole in memory."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ppl.core.options import dtype_name
from ppl.errors import not_causal, warn
from ppl.model import live
from ppl.model.batches import Batch, pass_tokens
from ppl.model.checks import Sample
from ppl.model.engine import BatchLimits, Engine, ModelInfo
from ppl.model.fingerprint import fingerprint
from ppl.model.forward import Forward
from ppl.model.heads import LogitsHead, backend_for
from ppl.model.prefill import Prefiller
from ppl.model.probe import choose_head, find_transform
from ppl.model.runner import ModelRunner
from ppl.model.sharding import ShardedForward, check_shared_run, is_sharded


class ResidentEngine(Engine):
    """The engine of a torch module, which must pass the self-checks.

    `files` has the fields of `ModelInfo` that describe them. Without any, the caller may change the module.
    `without_adapter` scores the base of a PEFT model, on the weights that the two share.
    `as_loaded` keeps an attention kernel that skips the model's softcap.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        backend: str,
        *,
        files: Mapping[str, Any] | None = None,
        without_adapter: bool = False,
        as_loaded: bool = False,
    ) -> None:
        self.module, self._name, self._files = module, name, files
        self._backend, self._without_adapter, self._as_loaded = backend, without_adapter, as_loaded
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            raise not_causal(f"{type(module).__name__} is an encoder-decoder model")
        self._check(self._new_forward())

    def hidden_states(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        try:
            yield from map(self._runner.run, batches)
        except BaseException:
            # Memory may have run out, and the cache is half made.
            self._runner.clear_cache()
            raise

    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self.module, self.info.dtype, self._without_adapter)

    def limits(self) -> BatchLimits:
        prefiller = self.prefiller
        return BatchLimits(
            pass_tokens(self.device, self.info.dtype, self._matrix_size),
            self._rope_switches,
            self._longest_batched if self.can_batch else 0,
            prefiller.longest,
            prefiller.longest_packed,
            prefiller.longest_checked,
            self._runner.cached_prefix,
            prefiller.size,
            prefiller.fault,
        )

    @contextmanager
    def session(self, distributed: bool) -> Iterator[None]:
        check_shared_run(self.module, distributed)
        self._refresh()
        try:
            yield
        finally:
            self._runner.clear_cache()
            self.forward.release()

    def check_length(self, length: int, subject: str, setting: str) -> None:
        """Only warn if the model has RoPE, which runs past the context, where a table of positions would crash."""
        context = live.scaled_context(self.module, self.info.context)
        if not live.rope_parameters(self.module):
            super().check_length(length, subject, setting)
        elif context is not None and length > context:
            warn(
                f"{subject} is above the model's context ({context} tokens), past which it may predict far worse. "
                f"Set {setting} to at most {context}."
            )

    def _new_forward(self) -> Forward:
        kind = ShardedForward if is_sharded(self.module) else Forward
        return kind(self.module, self._without_adapter, self._as_loaded)

    def _refresh(self) -> None:
        """Check the model again if its owner has moved it, adapted its head or changed what follows that."""
        forward = self._new_forward()
        # A scale or a bias after the head may be learned, and only a probe shows that it has moved.
        if _layout(forward) != self._layout or (
            self._files is None and find_transform(forward, self._probe_inputs) != self._transform
        ):
            self._check(forward)

    def _check(self, forward: Forward) -> None:
        module, context = self.module, live.context_length(self.module, self._without_adapter)
        self.backend = backend_for(self._backend, forward.device, forward.dtype)
        sample = Sample(forward, context)
        sample.check_language_model()
        transform = find_transform(forward, sample.inputs)
        self.head = choose_head(forward, sample, transform, self._backend)
        self.forward, self.device, self.states_dtype = forward, forward.device, forward.dtype
        takes_logits = isinstance(self.head, LogitsHead)
        self.can_batch = not takes_logits and sample.survives_batching(self.head)
        dtype = dtype_name(min(forward.dtype, sample.coarsest_dtype, key=lambda dtype: dtype.itemsize))
        vocabulary = live.input_vocabulary(module) or self.head.width
        self.info = ModelInfo(self._name, dtype, context, vocabulary, **self._files or {})
        self.idle_pass = self._run_idle_pass if isinstance(forward, ShardedForward) else None
        self._rope_switches, self._longest_batched = live.rope_switches(module), live.longest_batched(module)
        self._matrix_size = live.mean_matrix_size(module)
        self.prefiller = Prefiller(forward, self.head, self._name, sample.eps, self._longest_cached())
        self._runner = ModelRunner(
            forward.logits if takes_logits else forward.head_inputs, self.prefiller, self.device
        )
        self._layout, self._probe_inputs, self._transform = _layout(forward), sample.inputs, transform
        forward.release()
        if rounded := self.head.rounded_logits:
            warn(
                f"This head gives only {rounded} logits, whose rounding can raise the perplexity. "
                "The signature says so. Load the model in float32 to avoid it."
            )

    def _run_idle_pass(self) -> None:
        self.forward.logits(self._probe_inputs[:1])

    def _longest_cached(self) -> int:
        """The longest input that may be prefilled from a KV cache."""
        # Prompt tuning brings a cache of its own, and some kinds of RoPE depend on the whole input's length.
        tuning = getattr(self.module, "active_peft_config", None)
        if not self.can_batch or self.idle_pass or getattr(tuning, "is_prompt_learning", False):
            return 0
        rope = str(live.rope_parameters(self.module))
        return min([self._longest_batched, *(self._rope_switches if "longrope" in rope else ())])


def _layout(forward: Forward) -> tuple[object, ...]:
    """The facts that decide how a model's head is computed, as far as they can be read without running it."""
    weight = getattr(forward.head, "weight", None)
    facts = (type(weight), getattr(weight, "shape", None), forward.has_plain_head, type(forward))
    return (forward.head, *facts, vars(forward.model).get("forward"), forward.device, forward.dtype)
