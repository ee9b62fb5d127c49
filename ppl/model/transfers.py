"""Copies between the host and a device that do not make the host wait for the work that is queued."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    # A copy from pageable memory waits.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def start_copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the copy and gives it. Any thread may call that."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    if not tensor.is_cuda:
        return lambda: copy
    done = torch.cuda.Event(blocking=True)
    done.record(torch.cuda.current_stream(tensor.device))

    def finish() -> Tensor:
        done.synchronize()
        return copy

    return finish
