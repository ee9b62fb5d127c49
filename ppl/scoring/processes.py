"""The processes that share a run. One that fails or dies stops the others."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ppl.errors import PplError, option

_BEAT_SECONDS = 0.1
_POLL_SECONDS = 0.005
# How many steps a process may be ahead of the slowest. It bounds the gaps that a killed run leaves.
_MOST_LEAD = 8
_STEPS_PER_GATHER = 1 << 32
_PEER_STOPPED = "Another process of this run has stopped, so this one stops too."
# A machine that vanishes closes no connection, so only silence reveals it.
_SILENCE = timedelta(minutes=5)
_IDLE, _WORKING, _LEAVING = range(3)

T = TypeVar("T")


class PeerStoppedError(PplError):
    """Another process stopped, and has said why itself if it could."""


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

    def advance(self) -> None:
        """Count a step, and wait until no process is far behind."""

    def gather(self, value: T, about: object = None) -> list[T]:
        """Every process's value, by rank. All must agree on what it is `about`."""
        return [value]


class DistributedProcesses(Processes):
    """Several processes. A thread on each exchanges a heartbeat over gloo, however long a batch takes."""

    def __init__(self, heartbeats: dist.ProcessGroup) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._heartbeats = heartbeats
        self._step = self._slowest = 0
        self._leaving = False
        self._hurry = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if not self._thread.is_alive():
            raise PeerStoppedError(_PEER_STOPPED)

    def advance(self) -> None:
        self._step += 1
        self._wait_for(self._step - _MOST_LEAD)

    def gather(self, value: T, about: object = None) -> list[T]:
        # Jump far ahead, so that a process with more steps left to take never waits for this one.
        self._step += _STEPS_PER_GATHER - self._step % _STEPS_PER_GATHER
        # Wait by heartbeat first: a caller's NCCL group would wait for a dead process until it timed out.
        self._wait_for(self._step)
        gathered = [(about, value)] * self.world_size
        try:
            dist.all_gather_object(gathered, gathered[0])
        except RuntimeError as error:
            raise PeerStoppedError(_PEER_STOPPED) from error
        if any(subject != about for subject, _ in gathered):
            raise PplError(
                "The processes were given different texts or protocols. "
                "Give each the whole text, and the work is shared out among them."
            )
        return [value for _, value in gathered]

    def leave(self) -> None:
        self._leaving = True
        self._hurry.set()
        self._thread.join()

    def _wait_for(self, step: int) -> None:
        while self._slowest < step:
            self._hurry.set()
            self._thread.join(_POLL_SECONDS)
            if self._slowest < step:
                self.check()

    def _beat(self) -> None:
        while True:
            state = torch.tensor([self._step, not self._leaving])
            try:
                dist.all_reduce(state, dist.ReduceOp.MIN, group=self._heartbeats)
            except RuntimeError:
                return
            self._slowest, all_staying = state.tolist()
            if not all_staying:
                return
            self._hurry.wait(_BEAT_SECONDS)
            self._hurry.clear()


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

    def advance(self) -> None:
        """Do nothing. Joint passes keep the processes together, and waiting here would hold up the others' passes."""

    def gather(self, value: T, about: object = None) -> list[T]:
        while self._take_turn(_IDLE) == _WORKING:
            self._idle_pass()
        return super().gather(value, about)

    def leave(self) -> None:
        if not self._has_stopped:
            with suppress(PeerStoppedError):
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
        if highest == _LEAVING:
            self._has_stopped = True
            raise PeerStoppedError(_PEER_STOPPED)
        return int(highest)


@contextmanager
def join_processes(distributed: bool, idle_pass: Callable[[], None] | None = None) -> Iterator[Processes]:
    """The processes that share this run. For a sharded model, `idle_pass` runs a forward pass on no input."""
    if distributed and not dist.is_initialized():
        _start_process_group()
    if not distributed or dist.get_world_size() == 1:
        yield Processes()
        return
    # Others may still be loading the model, for longer than the heartbeat's timeout.
    dist.barrier()
    heartbeats = dist.new_group(backend="gloo", timeout=_SILENCE)
    processes = (
        DistributedProcesses(heartbeats) if idle_pass is None else LockstepProcesses(heartbeats, idle_pass)
    )
    try:
        yield processes
    finally:
        processes.leave()
        dist.destroy_process_group(heartbeats)


def _start_process_group() -> None:
    if "WORLD_SIZE" not in os.environ:
        raise PplError(
            f"A distributed run needs its processes. Start it with torchrun, or leave {option('distributed')} out."
        )
    # Only the host's objects are exchanged. NCCL would add nothing, and refuses processes that share a GPU.
    dist.init_process_group("gloo")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
