"""The processes that share a run. One that fails or dies stops the others."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from ppl.errors import PplError, option

_BEAT_SECONDS = 0.1
_POLL_SECONDS = 0.005
_PEER_STOPPED = "Another process of this run has stopped, so this one stops too."
# A machine that vanishes closes no connection, so only silence reveals it.
_SILENCE = timedelta(minutes=5)
_IDLE, _WORKING, _LEAVING = range(3)

T = TypeVar("T")


class PeerStoppedError(PplError):
    """Another process was killed or interrupted. One that meets a `PplError` passes that on instead."""


class Processes:
    """The processes that share a run. This base class is a single process."""

    rank = 0
    world_size = 1
    # Whether a batch that ran out of memory may be tried again.
    may_retry = True

    def before_batch(self) -> None:
        """Wait until the next forward pass may begin."""

    def check(self) -> None:
        """Raise if another process has stopped."""

    def barrier(self) -> None:
        """Wait for all the others."""

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return [value]

    def gather_to_first(self, value: T) -> list[T]:
        """`gather`, but every process except the first gets an empty list."""
        return [value]


class DistributedProcesses(Processes):
    """Several processes. A thread on each exchanges a heartbeat over gloo, however long a batch takes."""

    def __init__(self, heartbeats: dist.ProcessGroup) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._heartbeats = heartbeats
        # How many barriers this process has reached, and how many all have.
        self._reached = self._passed = 0
        self._leaving = False
        # Why this process leaves, and once the heartbeat has ended, why the first did that said so.
        self.error: PplError | None = None
        self._hurry = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if not self._thread.is_alive():
            raise self.error or PeerStoppedError(_PEER_STOPPED)

    def barrier(self) -> None:
        """Wait by heartbeat, since a caller's NCCL group would wait for a dead process until it timed out."""
        self._reached += 1
        while self._passed < self._reached:
            self._hurry.set()
            self._thread.join(_POLL_SECONDS)
            if self._passed < self._reached:
                self.check()

    def gather(self, value: T) -> list[T]:
        self.barrier()
        gathered = [value] * self.world_size
        with _noticing_a_dead_peer():
            dist.all_gather_object(gathered, value)
        return gathered

    def gather_to_first(self, value: T) -> list[T]:
        self.barrier()
        gathered = [value] * self.world_size if self.rank == 0 else None
        with _noticing_a_dead_peer():
            dist.gather_object(value, gathered, dst=0)
        return gathered or []

    def leave(self) -> None:
        self._leaving = True
        self._hurry.set()
        self._thread.join()

    def _beat(self) -> None:
        with suppress(RuntimeError):
            while True:
                state = torch.tensor([self._reached, not self._leaving])
                dist.all_reduce(state, dist.ReduceOp.MIN, group=self._heartbeats)
                self._passed, all_staying = state.tolist()
                if not all_staying:
                    break
                self._hurry.wait(_BEAT_SECONDS)
                self._hurry.clear()
            errors = [self.error] * self.world_size
            dist.all_gather_object(errors, self.error, group=self._heartbeats)
            self.error = next(filter(None, errors), None)


class LockstepProcesses(DistributedProcesses):
    """The processes of a sharded model, which must all join each forward pass, if only with an idle one."""

    # A pass that was broken off leaves the others in the middle of theirs.
    may_retry = False

    def __init__(self, heartbeats: dist.ProcessGroup, idle_pass: Callable[[], None]) -> None:
        self._turns, self._idle_pass = dist.new_group(backend="gloo"), idle_pass
        self._has_stopped = False
        super().__init__(heartbeats)

    def before_batch(self) -> None:
        self._take_turn(_WORKING)

    def barrier(self) -> None:
        while self._take_turn(_IDLE) == _WORKING:
            self._idle_pass()
        super().barrier()

    def leave(self) -> None:
        if not self._has_stopped:
            self._take_turn(_LEAVING)
        super().leave()
        dist.destroy_process_group(self._turns)

    def _take_turn(self, state: int) -> int:
        """Tell the others this process's state, and return the highest of all."""
        highest = torch.tensor(state, device="cpu")
        try:
            dist.all_reduce(highest, dist.ReduceOp.MAX, group=self._turns)
        except RuntimeError:
            highest.fill_(_LEAVING)
        if highest == _LEAVING and state != _LEAVING:
            self._has_stopped = True
            self._thread.join()
            self.check()
        return int(highest)


@contextmanager
def join_processes(distributed: bool, idle_pass: Callable[[], None] | None = None) -> Iterator[Processes]:
    """The processes that share this run. For a sharded model, `idle_pass` runs a forward pass on no input."""
    if distributed and not dist.is_initialized():
        _start_process_group()
    if not distributed or dist.get_world_size() == 1:
        yield Processes()
        return
    with _noticing_a_dead_peer():
        # Others may still be loading the model, for longer than the heartbeat's timeout.
        dist.barrier()
        heartbeats = dist.new_group(backend="gloo", timeout=_SILENCE)
    processes = (
        DistributedProcesses(heartbeats) if idle_pass is None else LockstepProcesses(heartbeats, idle_pass)
    )
    try:
        yield processes
    except PplError as error:
        processes.error = error
        raise
    finally:
        processes.leave()
        dist.destroy_process_group(heartbeats)


def on_first_process(distributed: bool, work: Callable[[], T]) -> T:
    """Do something once. Every process gets its value, or its error."""
    with join_processes(distributed) as processes:
        return cast(T, processes.gather(work() if processes.rank == 0 else None)[0])


@contextmanager
def _noticing_a_dead_peer() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerStoppedError(_PEER_STOPPED) from error


def _start_process_group() -> None:
    if "WORLD_SIZE" not in os.environ:
        raise PplError(
            f"A distributed run needs its processes. Start it with torchrun, or leave {option('distributed')} out."
        )
    # Only the host's objects are exchanged. NCCL would add nothing, and refuses processes that share a GPU.
    dist.init_process_group("gloo")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
