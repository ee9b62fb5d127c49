"""Check and time the tiles of one contest, and name its winner."""

import functools
import statistics
from dataclasses import dataclass, field

import torch

from benchmarks.support.heads import HeadCase, draw_inputs
from benchmarks.support.measuring import device_time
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
    tile: Tile
    fault: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    """The median on each case."""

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
            planned = plan_with(trial.tile, kernel, inputs, other, card)
            for result in planned.results:
                # Fresh memory may still hold an earlier tile's right answer.
                result.fill_(torch.nan if result.is_floating_point() else -1)
            answer = [result.clone() for result in run(planned)]
            check_results(kernel, answer, inputs)
            if runners:
                check_agreement(answer, runners[0][2], inputs)
            runners.append((trial, planned, answer))
        except Exception as error:
            kind = WRONG if isinstance(error, AssertionError) else type(error).__name__
            trial.fault = f"{kind}: {' '.join(str(error).split())[:200]}"
            # At once: after a CUDA error, this process may get no further.
            print(f"{tile_name(trial.tile)} on {case}: {trial.fault}")

    times: dict[Tile, list[float]] = {trial.tile: [] for trial, _, _ in runners}
    # In turns, so that a card that slows as it heats is slower for all alike.
    for _ in range(1 if card.interpreted else ROUNDS):
        for trial, planned, answer in runners:
            times[trial.tile].append(device_time(functools.partial(run, planned), device).seconds)
            if not all(map(torch.equal, planned.results, answer)):
                trial.fault = f"{WRONG}: a repeat gave other bits"
    for trial, _, _ in runners:
        trial.seconds[str(case)] = statistics.median(times[trial.tile])


def winner(trials: list[Trial]) -> Trial | None:
    """The first trial is of the table's present tile."""
    sound = [trial for trial in trials if not trial.fault]
    return min(
        sound, key=lambda trial: trial.mean_seconds * (1 if trial is trials[0] else LEAST_GAIN), default=None
    )
