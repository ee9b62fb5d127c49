"""The processes that share a run. One that fails or dies stops the others."""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ppl.errors import PplError

_BEAT_SECONDS = 0.1
# A machine that vanishes closes no connection, so only silence reveals it.
_SILENCE = timedelta(minutes=5)

T = TypeVar("T")


class PeerStoppedError(PplError):
    """Another process stopped, and has said why itself if it could."""


class Team:
    """A team of one."""

    rank = 0
    size = 1

    def check(self) -> None:
        """Raise if another process has stopped."""

    def advance(self, lead: int) -> None:
        """Count a step, and wait until no process is more than `lead` steps behind."""

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return [value]


class DistributedTeam(Team):
    """A thread on each process exchanges a heartbeat over gloo, however long a batch takes."""

    def __init__(self, heartbeats: dist.ProcessGroup) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._heartbeats = heartbeats
        self._step = self._slowest = 0
        self._leaving = False
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if not self._thread.is_alive():
            raise PeerStoppedError("Another process of this run has stopped, so this one stops too.")

    def advance(self, lead: int) -> None:
        self._step += 1
        while self._slowest < self._step - lead:
            self._thread.join(_BEAT_SECONDS / 10)
            if self._slowest < self._step - lead:
                self.check()

    def gather(self, value: T) -> list[T]:
        # Only once all are here: NCCL would wait for a dead process until it timed out.
        self.advance(lead=0)
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def leave(self) -> None:
        self._leaving = True
        self._thread.join()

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
            time.sleep(_BEAT_SECONDS)


@contextmanager
def join_team(distributed: bool, device: torch.device) -> Iterator[Team]:
    if distributed and not dist.is_initialized():
        _start_process_group(device)
    if not distributed or dist.get_world_size() == 1:
        yield Team()
        return
    # The others may still be loading the model, which can take longer than a silence may.
    dist.barrier()
    heartbeats = dist.new_group(backend="gloo", timeout=_SILENCE)
    team = DistributedTeam(heartbeats)
    try:
        yield team
    finally:
        team.leave()
        dist.destroy_process_group(heartbeats)


def _start_process_group(device: torch.device) -> None:
    if "WORLD_SIZE" not in os.environ:
        raise PplError(
            "A distributed run needs its processes. Start it with torchrun, or leave distributed off."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
