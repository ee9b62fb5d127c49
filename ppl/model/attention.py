"""Which attention kernel a model gets."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from ppl.model.overrides import TorchOverride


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
                stack.enter_context(TorchOverride(functional.scaled_dot_product_attention, _attend_ungrouped))
        yield


def skips_softcap(config: Any) -> bool:
    """Whether the model's attention drops its softcap, as SDPA does for Gemma 2 in some versions of transformers."""
    has_softcap = getattr(config, "attn_logit_softcapping", None) is not None
    return has_softcap and getattr(config, "_attn_implementation", None) == "sdpa"


@contextmanager
def eager_attention(config: Any) -> Iterator[None]:
    kernel, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = kernel


def _attend_ungrouped(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Tensor:
    """Attention with a copy of the keys and values for each query head, as the memory-efficient kernel needs.

    transformers passes grouped heads as they are. If flash attention cannot take them, PyTorch falls back to its
    math kernel, which stores every score: 128 GiB for 32 heads on 32,768 tokens.
    """
    if enable_gqa:
        key, value = (it.repeat_interleave(query.shape[-3] // it.shape[-3], -3) for it in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)


def _has_kernel_for_grouped_queries(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash attention or cuDNN's can run, which needs 16 bits and Ampere or later."""
    return (
        dtype.itemsize == 2
        and (cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled())
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
