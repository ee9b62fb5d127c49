"""Peak memory and device time."""

import itertools
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

# Several times the L2 cache of any GPU.
EVICTION_BYTES = 256 * 2**20
# About a millisecond, which is longer than Python takes to launch any one op.
HEAD_START_CYCLES = 2_000_000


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


def wall_seconds(function: Callable[[], object], device: torch.device) -> float:
    """The time until the device has finished the call's work, with all that the host does."""
    _wait_for(device)
    start = time.perf_counter()
    function()
    _wait_for(device)
    return time.perf_counter() - start


def device_seconds(function: Callable[[], object], device: torch.device) -> float:
    """The time that the device spends on the call, from a cold cache and without the cost of launching."""
    if device.type != "cuda":
        return wall_seconds(function, device)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # By reading: a write would leave dirty lines for the timed call to flush.
    torch.empty(EVICTION_BYTES // 4, device=device).sum()
    # The GPU spins while the host queues the call's kernels.
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    function()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
