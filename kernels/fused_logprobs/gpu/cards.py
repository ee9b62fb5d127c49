"""The little that a launch plan needs to know about a GPU."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

KIB = 1024


@dataclass(frozen=True)
class Card:
    """A GPU, or Triton's interpreter in its place."""

    arch: str
    """Such as "sm_90" or "gfx942"."""
    processors: int
    shared_memory: int
    """The most bytes that one program may use."""
    interpreted: bool = False


# One card for each architecture that the kernels are compiled for in CI.
KNOWN_CARDS = {
    "T4": Card("sm_75", 40, 64 * KIB),
    "A100": Card("sm_80", 108, 163 * KIB),
    "A10": Card("sm_86", 72, 99 * KIB),
    "L4": Card("sm_89", 58, 99 * KIB),
    "H100": Card("sm_90", 132, 227 * KIB),
    "B200": Card("sm_100", 148, 227 * KIB),
    "RTX 5090": Card("sm_120", 170, 99 * KIB),
    "MI300X": Card("gfx942", 304, 64 * KIB),
}
# The interpreter follows an H100's plans, which use both ways of loading.
INTERPRETER = replace(KNOWN_CARDS["H100"], interpreted=True)


def card_of(device: torch.device) -> Card | None:
    """Describe what runs Triton kernels for tensors on `device`, if anything does."""
    if device.type in ("cpu", "cuda") and _interpreting():
        return INTERPRETER
    if device.type != "cuda":
        return None
    return _cuda_card(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _interpreting() -> bool:
    """Whether Triton interprets. It reads TRITON_INTERPRET as it defines each function, so ask one of its own."""
    import triton

    return not isinstance(triton.language.sum, triton.JITFunction)


@functools.cache
def _cuda_card(index: int) -> Card:
    # torch's stubs lack some of the fields.
    properties: Any = torch.cuda.get_device_properties(index)
    processors = properties.multi_processor_count
    if torch.version.hip:
        return Card(properties.gcnArchName.split(":")[0], processors, properties.shared_memory_per_block)
    arch = f"sm_{properties.major}{properties.minor}"
    return Card(arch, processors, properties.shared_memory_per_block_optin)
