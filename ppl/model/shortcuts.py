"""Faster float32 layers for a forward pass on a CPU. Each gives PyTorch's answer, up to rounding."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.activations import NewGELUActivation

from fused_logprobs.chunked import onednn
from fused_logprobs.chunked.autotuning import Autotuner, Call, expect_work, sample
from fused_logprobs.chunked.heap import keep_freed_memory
from ppl.model import cpu_attention, live
from ppl.model.float32 import is_dense

# Every torch call takes a few microseconds longer meanwhile, which a smaller forward pass would not repay.
LEAST_MULTIPLICATIONS = 1 << 32


@contextmanager
def use_for(model: nn.Module, tokens: int) -> Iterator[None]:
    """Use the shortcuts for one forward pass over that many tokens. The model is as it was afterwards."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    with ExitStack() as stack:
        if tokens * weights >= LEAST_MULTIPLICATIONS and not live.rounds_activations(model):
            expect_work(tokens, weights)
            keep_freed_memory()
            stack.enter_context(Shortcuts())
            for module in model.modules():
                # GPT-2's GELU makes eight tensors, one for each step of its formula.
                if type(module) is NewGELUActivation and "forward" not in vars(module):
                    stack.callback(delattr, module, "forward")
                    module.forward = _stepwise_gelu  # type: ignore[method-assign]
        yield


class Shortcuts(TorchFunctionMode):
    """Sends torch calls to their shortcuts. One that returns None leaves the call to PyTorch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, output = kwargs or {}, None
        if func is functional.linear and not kwargs and _are_plain(*args):
            output = _onednn_linear(*args)
        elif func is torch.addmm and not kwargs and len(args) == 3 and _are_plain(*args):
            # GPT-2's `Conv1D` calls this.
            bias, input, weight = args
            output = _onednn_linear(input, weight.t(), bias) if input.ndim == weight.ndim == 2 else None
        elif func is functional.gelu and kwargs == {"approximate": "tanh"} and _are_plain(*args):
            output = _sigmoid_gelu(*args) if _GELUS.rival_wins() else None
        elif func is functional.scaled_dot_product_attention and len(args) == 3 and _are_plain(*args):
            output = cpu_attention.attention(*args, **kwargs)
        return func(*args, **kwargs) if output is None else output


def _are_plain(*tensors: Any) -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and all(
        it is None
        or (
            is_dense(it)
            and it.is_cpu
            and it.dtype is torch.float32
            and it.layout is torch.strided
            and not it.is_nested
        )
        for it in tensors
    )


def _stepwise_gelu(input: Tensor) -> Tensor:
    return _sigmoid_gelu(input) if _are_plain(input) else NewGELUActivation().forward(input)


def _sigmoid_gelu(input: Tensor) -> Tensor:
    """GELU's tanh formula in one tensor, by (1 + tanh(u)) / 2 = sigmoid(2u). PyTorch's tanh is slow."""
    factor = 2 * math.sqrt(2 / math.pi)
    output = torch.addcmul(input.new_tensor(factor), input, input, value=0.044715 * factor)
    return output.mul_(input).sigmoid_().mul_(input)


def _gelus() -> tuple[Call, Call]:
    input = sample(512, 2048)
    return lambda: functional.gelu(input, approximate="tanh"), lambda: _sigmoid_gelu(input)


_GELUS = Autotuner(_gelus)


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """A linear layer through oneDNN. None where that does not suit, or is no faster than PyTorch's choice, MKL."""
    suits = (
        weight.ndim == 2
        and input.ndim >= 2
        and input.shape[-1] == weight.shape[1]
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )
    if not suits or not onednn.is_faster(input.shape[:-1].numel(), weight):
        return None
    rows = input.flatten(0, -2)
    return onednn.linear(onednn.padded(rows), weight, bias)[: len(rows)].unflatten(0, input.shape[:-1])
