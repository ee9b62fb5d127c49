"""Autotuning: time two implementations, since neither a CPU's maker nor its instruction set tells the faster."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

# In multiplications: about half a second for two cores, and some five times what autotuning takes.
LEAST_WORK = 1 << 35
# Fewer rows mostly wait for memory, whichever library reads it.
_LEAST_ROWS = 64
# How many times as fast the rival must be to win a round. Where the two are level, noise should not decide.
_MARGIN = 1.08
_ROUNDS_TO_WIN = 4
# A first call generates code. The next two may still page in their results, which can double their time.
_ROUNDS_TO_WARM_UP = 3
# The calls of each candidate when the timings are closest.
MOST_CALLS = _ROUNDS_TO_WARM_UP + 2 * _ROUNDS_TO_WIN - 1

Call = Callable[[], object]

_work = 0


def expect_work(rows: int, weights: int) -> None:
    """Announce a matmul of each row with that many weights, so that one implementation does all of it."""
    global _work
    if rows >= _LEAST_ROWS:
        _work += rows * weights


@dataclass(frozen=True)
class Autotuner:
    """Times PyTorch's implementation against a rival, once the process has met enough work to repay that."""

    candidates: Callable[[], tuple[Call, Call]]
    """Makes sample inputs, and returns the usual way and the rival as calls on them."""
    verdicts: dict[int, bool] = field(default_factory=dict)
    """For each number of threads."""

    def rival_wins(self) -> bool:
        if _work < LEAST_WORK or torch.are_deterministic_algorithms_enabled():
            return False
        threads = torch.get_num_threads()
        if threads not in self.verdicts:
            self.verdicts[threads] = _rival_is_faster(*self.candidates())
        return self.verdicts[threads]


def sample(*shape: int) -> torch.Tensor:
    """An input for timing. It leaves the random state alone, and ignores the default dtype and device."""
    return torch.full(shape, 0.5, dtype=torch.float32, device="cpu")


def _rival_is_faster(usual: Call, rival: Call) -> bool:
    for _ in range(_ROUNDS_TO_WARM_UP):
        usual(), rival()
    # The two take turns, since a shared machine's speed drifts, and no one disturbed round decides.
    rounds: list[bool] = []
    while max(rounds.count(True), rounds.count(False)) < _ROUNDS_TO_WIN:
        rounds.append(_seconds(usual) > _MARGIN * _seconds(rival))
    return rounds[-1]


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
