"""Check and time the tiles of one contest, and name its winner."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import fused_logprobs
from benchmarks.support.heads import HeadCase, Inputs, draw_inputs
from benchmarks.support.measuring import Timing, device_time
from benchmarks.tuning.answers import check_agreement, check_results
from benchmarks.tuning.contests import tile_name
from benchmarks.tuning.plans import plan_with
from fused_logprobs.gpu.cards import Card
from fused_logprobs.gpu.launch import run
from fused_logprobs.gpu.tiles import Kernel, Tile

ROUNDS = 7
# A challenger must gain more than noise would give it.
LEAST_GAIN = 1.02
WRONG = "wrong answer"


@dataclass
class Trial:
    """One contender in one contest."""

    tile: Tile | None
    """None for the torch backend."""
    fault: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    """The median on each case."""
    host_late: bool = False

    @property
    def mean_seconds(self) -> float:
        return statistics.geometric_mean(self.seconds.values())


def time_trials(
    trials: list[Trial], kernel: Kernel, case: HeadCase, card: Card, device: torch.device, dtype: torch.dtype
) -> None:
    """Give each trial that has no fault yet its time on this case, or a fault."""
    inputs = draw_inputs(case, device, dtype)
    other = inputs.perturbed if kernel == "divergence" else inputs
    runners = []
    for trial in (each for each in trials if not each.fault):
        try:
            call = _prepare(trial.tile, kernel, inputs, other, card)
            answer = [result.clone() for result in call()]
            check_results(kernel, answer, inputs)
            if runners:
                check_agreement(answer, runners[0][2], inputs)
            runners.append((trial, call, answer))
        except Exception as error:
            kind = WRONG if isinstance(error, AssertionError) else type(error).__name__
            trial.fault = f"{kind}: {' '.join(str(error).split())[:200]}"
            # At once: after a CUDA error, this process may get no further.
            print(f"{tile_name(trial.tile)} on {case}: {trial.fault}")

    timings: dict[Tile | None, list[Timing]] = {trial.tile: [] for trial, _, _ in runners}
    # In turns, so that a card that slows as it heats is slower for all alike.
    for _ in range(1 if card.interpreted else ROUNDS):
        for trial, call, answer in runners:
            results: list[Tensor] = []
            timings[trial.tile].append(device_time(functools.partial(_keep, call, results), device))
            if not all(map(torch.equal, results, answer)):
                trial.fault = f"{WRONG}: a repeat gave other bits"
    for trial, _, _ in runners:
        trial.seconds[str(case)] = statistics.median(each.seconds for each in timings[trial.tile])
        trial.host_late |= any(each.host_late for each in timings[trial.tile])


def _prepare(
    tile: Tile | None, kernel: Kernel, inputs: Inputs, other: Inputs, card: Card
) -> Callable[[], list[Tensor]]:
    if tile is None:
        return functools.partial(_torch_results, kernel, inputs, other)
    planned = plan_with(tile, kernel, inputs, other, card)
    for result in planned.results:
        # Fresh memory may still hold an earlier tile's right answer.
        result.fill_(torch.nan if result.is_floating_point() else -1)
    return functools.partial(run, planned)


def _torch_results(kernel: Kernel, inputs: Inputs, other: Inputs) -> list[Tensor]:
    second = (other.hidden, other.head) if kernel == "divergence" else ()
    function = getattr(fused_logprobs, f"token_{kernel}")
    results = function(inputs.hidden, inputs.head, *second, inputs.targets, backend="torch")
    return [results] if kernel == "logprobs" else list(results)


def _keep(call: Callable[[], list[Tensor]], results: list[Tensor]) -> None:
    results += call()


def winner(trials: list[Trial]) -> Trial | None:
    """The best tile. The first trial is of the table's present one."""
    sound = [trial for trial in trials if trial.tile and not trial.fault]
    return min(
        sound, key=lambda trial: trial.mean_seconds * (1 if trial is trials[0] else LEAST_GAIN), default=None
    )
