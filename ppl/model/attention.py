"""Which attention kernel a model gets."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@contextmanager
def efficient_attention(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Keep a model's attention off the kernels that would slow it or fill the GPU. All is put back afterwards."""
    with ExitStack() as stack:
        if device.type == "cuda":
            if cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled():
                # Hopper's first choice builds a plan for each new shape, and batches seldom repeat one.
                stack.callback(cuda.enable_cudnn_sdp, True)
                cuda.enable_cudnn_sdp(False)
            if not _has_kernel_for_grouped_queries(device, dtype):
                stack.enter_context(UngroupedAttention())
        yield


def skips_softcap(config: Any) -> bool:
    """PyTorch's attention has no softcap, and some versions of transformers give it to Gemma 2 all the same."""
    has_softcap = getattr(config, "attn_logit_softcapping", None) is not None
    return has_softcap and getattr(config, "_attn_implementation", None) == "sdpa"


@contextmanager
def eager_attention(config: Any) -> Iterator[None]:
    kernel, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = kernel


class UngroupedAttention(TorchFunctionMode):
    """Gives each query head its own copy of its keys and values, as PyTorch's memory-efficient kernel needs.

    transformers passes grouped heads as they are. If flash attention cannot take them, PyTorch falls back to its
    math kernel, which stores every score: 128 GiB for 32 heads on 32,768 tokens.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        is_attention = func is functional.scaled_dot_product_attention
        return (_ungrouped if is_attention else func)(*args, **(kwargs or {}))


def _ungrouped(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Tensor:
    if enable_gqa:
        key, value = (it.repeat_interleave(query.shape[-3] // it.shape[-3], -3) for it in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)


def _has_kernel_for_grouped_queries(device: torch.device, dtype: torch.dtype) -> bool:
    """Flash attention and cuDNN's take them, but only in 16 bits and from Ampere on."""
    return (
        dtype.itemsize == 2
        and (cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled())
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
