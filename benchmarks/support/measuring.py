"""Peak memory and device time."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

# Several times the L2 cache of any GPU.
EVICTION_BYTES = 256 * 2**20
# Several times what Python takes to launch any one op. A GPU's clock runs at about 2 GHz.
HEAD_START_SECONDS = 0.01
HEAD_START_CYCLES = int(HEAD_START_SECONDS * 2e9)


@dataclass(frozen=True)
class Timing:
    """The time of one call."""

    seconds: float
    host_late: bool = False
    """Whether the GPU began before the host had queued the whole call. The time may then include waiting."""


def peak_extra_bytes(function: Callable[[], object], device: torch.device) -> int:
    """The most bytes that PyTorch's allocator held during the call, beyond what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def wall_time(function: Callable[[], object], device: torch.device) -> Timing:
    """The time until the device has finished the call's work, with all that the host does."""
    wait_for(device)
    start = time.perf_counter()
    function()
    wait_for(device)
    return Timing(time.perf_counter() - start)


def device_time(function: Callable[[], object], device: torch.device) -> Timing:
    """The time that the device spends on the call, from a cold cache and without the cost of launching."""
    if device.type != "cuda":
        return wall_time(function, device)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _evict_l2(device)
    # The GPU spins while the host queues the call's kernels.
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    function()
    stop.record()
    host_late = start.query()
    stop.synchronize()
    return Timing(start.elapsed_time(stop) / 1000, host_late)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _evict_l2(device: torch.device) -> None:
    # By reading: a write would leave dirty lines for the timed call to flush.
    torch.empty(EVICTION_BYTES // 4, device=device).sum()
