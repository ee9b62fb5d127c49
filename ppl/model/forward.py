"""The model's own forward pass, with hooks on its head."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppl.errors import not_causal
from ppl.model import live, shortcuts
from ppl.model.float32 import is_dense

_OP_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Forward:
    """Every call takes token ids of shape (batch, time), with no mask and no cache."""

    def __init__(self, model: nn.Module, without_adapter: bool) -> None:
        self.model = model
        self.head = live.head(model)
        self.device, self.dtype = live.placement(model)
        self._without_adapter = without_adapter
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

    def borrowed(self) -> AbstractContextManager[None]:
        return live.borrowed(self.model, self.device, self._without_adapter)

    def logits(self, inputs: Tensor) -> Tensor:
        """(batch, time, V). Rows that prompt tuning puts in front are left out."""
        return self._call(inputs)[:, -inputs.shape[1] :]

    def head_inputs(self, inputs: Tensor) -> Tensor:
        """(batch, time, D). The head gets one row, rather than none, so that wrappers can finish."""
        seen = []

        def shrink(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            seen.append(arguments[0])
            return (arguments[0][:1, -1:], *arguments[1:])

        assert self.head is not None
        has_shortcuts = self.device.type == "cpu" and self.dtype is torch.float32
        with (
            self.head.register_forward_pre_hook(shrink, prepend=True),
            shortcuts.taken(self.model, inputs.numel()) if has_shortcuts else nullcontext(),
        ):
            self._call(inputs)
        (hidden,) = seen
        return hidden[:, -inputs.shape[1] :]

    def after_head(self, inputs: Tensor, replace: Callable[[Tensor], Tensor]) -> Tensor:
        """What the model returns when its head's output goes through `replace` first."""
        assert self.head is not None
        with self.head.register_forward_hook(lambda _, __, output: replace(output)):
            return self._call(inputs)

    def _call(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.device)
        with self.borrowed():
            if self._by_name:
                output = self.model(input_ids=inputs, **self._arguments)
            else:
                output = self.model(inputs, **self._arguments)
        if isinstance(output, tuple):
            output = output[0]
        logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise not_causal(f"{type(self.model).__name__} returns no logits for each position")
        return logits
