"""Where and when a figure was measured."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from fused_logprobs.gpu.tiles import TABLE_VARIABLE

PACKAGES = ("triton", "transformers", "lm-eval", "cut-cross-entropy", "liger-kernel", "quack-kernels")


@dataclass(frozen=True)
class Machine:
    """The device and the software that gave a figure."""

    device: str
    """The GPU's or the CPU's name."""
    kind: str
    """Either "cuda" or "cpu"."""
    threads: int
    versions: dict[str, str]
    date: str
    """When the run began. Only rows with the same date may be divided by each other."""
    tiles: str = ""
    """On a GPU, "shipped" or "tuned": whether a table of one's own came before the shipped one."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_machine(device: torch.device) -> Machine:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name()
    date = datetime.now(UTC).isoformat(timespec="seconds")
    tiles = "" if device.type != "cuda" else "tuned" if os.environ.get(TABLE_VARIABLE) else "shipped"
    return Machine(name, device.type, torch.get_num_threads(), versions, date, tiles)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
