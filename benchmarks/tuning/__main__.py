"""Time 16-bit tiles and the torch backend on this GPU. FOLDER gets every time, and the winners as a tile table."""

import argparse
import sys
import time
from pathlib import Path
from typing import get_args

import torch

from benchmarks.support.heads import benchmark_dtype
from benchmarks.support.machine import default_device, describe_machine
from benchmarks.tuning.contests import contests
from benchmarks.tuning.screening import compilers, screen
from benchmarks.tuning.standings import Standings
from benchmarks.tuning.timing import WRONG, Trial, time_trials
from fused_logprobs.gpu.cards import card_of
from fused_logprobs.gpu.tiles import Kernel, Rule


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=["gpu", "tiny"], default="gpu")
    parser.add_argument("--resume", action="store_true", help="keep the contests that FOLDER holds")
    arguments = parser.parse_args()
    device = default_device()
    card, machine = card_of(device), describe_machine(device)
    if card is None or card.interpreted != (arguments.size == "tiny"):
        parser.error("tuning needs a GPU, and --size=tiny needs TRITON_INTERPRET=1")
    dtype = torch.float16 if card.interpreted else benchmark_dtype(device)
    everything = [each for kernel in get_args(Kernel) for each in contests(kernel, card.interpreted)]
    standings = Standings(arguments.folder, everything, card, machine, arguments.resume)

    with compilers(card) as pool:
        # A kernel at a time, so that a run that is cut short loses little. Nothing compiles during a timing.
        for kernel in get_args(Kernel):
            began = time.monotonic()
            verdicts = screen(standings.undecided(kernel), card, dtype, pool)
            print(f"Compiled {kernel} in {time.monotonic() - began:.0f} s")
            for contest, faults in verdicts.items():
                trials = [*(Trial(tile, fault) for tile, fault in faults.items()), Trial(None)]
                for case in contest.cases:
                    time_trials(trials, kernel, case, card, device, dtype)
                standings.add(contest, trials)

    table, trials = standings.table(), [trial for each in standings.trials.values() for trial in each]
    rules = sum(isinstance(rule, Rule) for rule in table)
    timed = sum(not trial.fault for trial in trials)
    wrong = sum(trial.fault.startswith(WRONG) for trial in trials)
    verdict = "; the torch backend is faster here" if rules < len(table) else ""
    counts = f"{timed} of {len(trials)} contenders timed, {wrong} wrong"
    print(f"{rules} of {len(everything)} rules measured; {counts}{verdict}")
    return int(wrong > 0 or rules < len(everything))


if __name__ == "__main__":
    sys.exit(main())
