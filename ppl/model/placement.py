"""Devices: which ones a process loads its model onto, and copies that do not make the host wait for them."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from ppl.core.options import Options
from ppl.errors import PplError, is_on_command_line, option

# The values of `device_map` with which accelerate spreads a model. Any other text names one device.
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")
# Loading needs some room beside the weights.
_USABLE_HOST_MEMORY = 0.9


def loading_keywords(options: Options) -> dict[str, Any]:
    """The keywords of `from_pretrained` that place a model."""
    device = choose_device(options)
    if options.device_map is None or _named_device(options) is not None:
        return {"device_map": None if device.type == "cpu" else device}
    return {"device_map": options.device_map, "max_memory": own_memory(options)}


def choose_device(options: Options) -> torch.device:
    """The model's device. If the model is spread, the first of this process's."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    named = _named_device(options)
    try:
        device = best if named is None else torch.device(named)
    except RuntimeError:
        raise PplError(f'Unknown device "{named}". Use cpu, cuda, cuda:N or mps.') from None
    if device.type == "cpu":
        return device
    setting = option("device" if options.device_map is None else "device_map")
    if device.type != best.type or (device.index or 0) >= torch.accelerator.device_count():
        raise PplError(f'This machine has no device "{device}". Leave {setting} out to use the best one.')
    if not options.distributed:
        return device
    own = torch.device(device.type, _own_gpus(options)[0])
    # In Python each process can name a GPU of its own, but all get the same command line.
    if device.index not in (None, own.index) and is_on_command_line() and local_processes() > 1:
        raise PplError(
            f"{setting} {device} would put all {local_processes()} processes of this machine on one GPU. "
            "Leave it out, and each takes its own. To choose among the GPUs, set CUDA_VISIBLE_DEVICES."
        )
    return own if device.index is None else device


def own_memory(options: Options) -> dict[int | str, int] | None:
    """This process's part of the machine, for a spread model. accelerate would give every process all of it."""
    is_shared = options.distributed and local_processes() > 1
    if not is_shared or options.device_map is None or choose_device(options).type != "cuda":
        return None
    memory: dict[int | str, int] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in _own_gpus(options)}
    return memory | {"cpu": int(_USABLE_HOST_MEMORY * psutil.virtual_memory().available / local_processes())}


def free_cached_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def _named_device(options: Options) -> str | None:
    is_one_device = isinstance(options.device_map, str) and options.device_map not in _SPREADING
    return str(options.device_map) if is_one_device else options.device


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _own_gpus(options: Options) -> range:
    """This process's GPUs. A launcher may show it only its own, so there can be fewer than processes."""
    visible, rank = torch.accelerator.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    each = (visible // local_processes() or visible) if options.device_map in _SPREADING else 1
    first = rank % (visible // each) * each
    return range(first, first + each)


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    # A copy from pageable memory waits.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def start_copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy, and return a function that waits for it and gives it. Any thread may call that."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    if not tensor.is_cuda:
        return lambda: copy
    done = torch.cuda.Event(blocking=True)
    done.record(torch.cuda.current_stream(tensor.device))

    def finish() -> Tensor:
        done.synchronize()
        return copy

    return finish
