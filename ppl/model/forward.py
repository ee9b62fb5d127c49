"""The model's own forward pass, with hooks on its head."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from ppl.errors import not_causal
from ppl.model import live, shortcuts
from ppl.model.attention import eager_attention, skips_softcap
from ppl.model.float32 import is_dense
from ppl.model.overrides import without_needless_waits

_OP_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Forward:
    """Runs a model on token ids of shape (batch, time), up to its LM head or through it."""

    def __init__(self, model: nn.Module, without_adapter: bool, as_loaded: bool = False) -> None:
        self.model = model
        self.head = live.head(model)
        self.device, self.dtype = live.placement(model)
        self._without_adapter = without_adapter
        self._needs_eager = not as_loaded and skips_softcap(live.text_config(model))
        parameters = inspect.signature(model.forward).parameters
        takes_more = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._by_name = takes_more or "input_ids" in parameters
        self._arguments = {"use_cache": False} if takes_more or "use_cache" in parameters else {}

    @property
    def has_plain_head(self) -> bool:
        """Whether the head is a weight and a bias alone: no adapter, quantizer, offloading or hook."""
        head = self.head
        if not isinstance(head, nn.Linear) or head._forward_hooks or head._forward_pre_hooks:
            return False
        # This hook of accelerate's wraps forward only to move tensors. An offloaded weight shows below.
        only_moves = type(getattr(head, "_hf_hook", None)).__name__ == "AlignDevicesHook"
        forward = head._old_forward if only_moves else head.forward
        weight = head._parameters.get("weight")
        present = (
            weight is not None and is_dense(weight) and not weight.is_meta and weight.dtype in _OP_DTYPES
        )
        return present and getattr(forward, "__func__", None) is nn.Linear.forward

    def head_parameters(self) -> list[Any]:
        """A plain head's weight and bias. They are read afresh, since a live model goes on training."""
        return [getattr(self.head, name) for name in ("weight", "bias")]

    def release(self) -> None:
        """Free what was kept from the last pass."""

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        with (
            live.eval_mode(self.model, self.device, self._without_adapter),
            eager_attention(live.text_config(self.model)) if self._needs_eager else nullcontext(),
        ):
            yield

    @property
    def has_eager_attention(self) -> bool:
        return self._needs_eager or live.text_config(self.model)._attn_implementation == "eager"

    def logits(self, inputs: Tensor) -> Tensor:
        """The (batch, time, V) logits. Rows that prompt tuning puts in front are left out."""
        return self._call(inputs)[:, -inputs.shape[1] :]

    def head_inputs(self, inputs: Tensor) -> Tensor:
        """The (batch, time, D) hidden states that enter the head."""
        return self._run_to_head(inputs, self._call)[0]

    def run_with_cache(self, inputs: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The head's inputs for tokens that follow those in `cache`, and the cache with these added."""
        arguments = {"use_cache": True, self._cache_keyword: cache}
        hidden, output = self._run_to_head(inputs, partial(self._output, **arguments))
        for value in output.values() if isinstance(output, dict) else output:
            if isinstance(value, Cache):
                return hidden, value
        raise TypeError("it returns none that can be forked")

    def run_packed(self, inputs: Tensor, positions: Tensor, mask: Tensor, cache: Any) -> Tensor:
        """The head's inputs, for tokens at these positions that attend as the 4D `mask` says."""
        arguments = self._arguments if cache is None else {"use_cache": True, self._cache_keyword: cache}
        call = partial(self._output, position_ids=positions, attention_mask=mask, **arguments)
        return self._run_to_head(inputs, call)[0]

    @cached_property
    def _cache_keyword(self) -> str:
        """The KV cache's keyword. transformers has renamed it, and a wrapper such as PEFT's only hands it on."""
        keywords = (
            name for module in self.model.modules() for name in inspect.signature(module.forward).parameters
        )
        return next((name for name in keywords if name in ("cache", "past_key_values")), "past_key_values")

    def _run_to_head(self, inputs: Tensor, call: Callable[[Tensor], Any]) -> tuple[Tensor, Any]:
        """The head's inputs and the model's output. The head runs on one row, so that wrappers can finish."""
        seen = []

        def shrink(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            seen.append(arguments[0])
            return (arguments[0][:1, -1:], *arguments[1:])

        assert self.head is not None
        with (
            self.head.register_forward_pre_hook(shrink, prepend=True),
            self._shortcuts(inputs.numel()),
        ):
            output = call(inputs)
        (hidden,) = seen
        return hidden[:, -inputs.shape[1] :], output

    def after_head(self, inputs: Tensor, replace: Callable[[Tensor], Tensor]) -> Tensor:
        """What the model returns when its head's output goes through `replace` first."""
        assert self.head is not None
        with self.head.register_forward_hook(lambda _, __, output: replace(output)):
            return self._call(inputs)

    def _shortcuts(self, tokens: int) -> AbstractContextManager[None]:
        has_shortcuts = self.device.type == "cpu" and self.dtype is torch.float32
        return shortcuts.use_for(self.model, tokens) if has_shortcuts else nullcontext()

    def _output(self, inputs: Tensor, **arguments: Any) -> Any:
        with self.eval_mode(), without_needless_waits():
            return self._run_model(inputs, **arguments)

    def _run_model(self, inputs: Tensor, **arguments: Any) -> Any:
        inputs = inputs.to(self.device)
        return self.model(input_ids=inputs, **arguments) if self._by_name else self.model(inputs, **arguments)

    def _call(self, inputs: Tensor) -> Tensor:
        return self._logits_in(self._output(inputs, **self._arguments))

    def _logits_in(self, output: Any) -> Tensor:
        if isinstance(output, tuple):
            output = output[0]
        logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise not_causal(f"{type(self.model).__name__} returns no logits for each position")
        return logits
