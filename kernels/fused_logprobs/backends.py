"""The choice between the Triton kernels and the PyTorch backend."""

import functools
import importlib.util
import warnings
from typing import Literal

import torch

from fused_logprobs.errors import InputError
from fused_logprobs.gpu.cards import card_of
from fused_logprobs.gpu.tiles import has_tiles, prefers_torch

BACKENDS = ("auto", "triton", "torch")


def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> Literal["triton", "torch"]:
    """Name the backend that runs for inputs on `device` whose dtypes promote to `dtype`."""
    if backend not in BACKENDS:
        raise InputError(f'Unknown backend "{backend}". Choose "auto", "triton" or "torch".')
    device = torch.device(device)
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return "torch"
    obstacle = _triton_obstacle(device, dtype)
    if obstacle is None:
        card = card_of(device)
        return "torch" if backend == "auto" and card and prefers_torch(card, dtype) else "triton"
    if backend == "triton":
        raise InputError(f'The Triton backend cannot run: {obstacle}. The "torch" backend runs anywhere.')
    _warn_once(f"Using the slower PyTorch path: {obstacle}.")
    return "torch"


def _triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (on Linux, pip install triton)"
    card = card_of(device)
    if card is None:
        return (
            f"the tensors are on {device}, and Triton needs an NVIDIA or AMD GPU "
            "(on a CPU, start Python with TRITON_INTERPRET=1 to run the kernels slowly)"
        )
    if not has_tiles(card, dtype):
        return f"no tile for {dtype} fits this GPU ({card.arch}, {card.shared_memory} bytes of shared memory)"
    return _driver_obstacle() if torch.cuda.is_available() and not card.interpreted else None


@functools.cache
def _driver_obstacle() -> str | None:
    """Why Triton's driver cannot start, if so. It compiles on first use, and a slim container lacks the tools."""
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:
        return (
            f"Triton cannot build its driver, for which it needs a C compiler and Python's headers ({error})"
        )
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
