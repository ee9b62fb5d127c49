"""Time 16-bit tiles on this GPU. FOLDER gets every time, and the winners as a tile table."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import torch

from benchmarks.support import record
from benchmarks.support.heads import benchmark_dtype
from benchmarks.support.machine import Machine, default_device, describe_machine
from benchmarks.tuning.contests import Contest, contests, tile_name
from benchmarks.tuning.screening import screen
from benchmarks.tuning.timing import WRONG, Trial, time_trials, winner
from fused_logprobs.gpu.cards import card_of
from fused_logprobs.gpu.tiles import Kernel, Rule, write_rules

COMPILING_SHARE = 0.55


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=["gpu", "tiny"], default="gpu")
    parser.add_argument(
        "--seconds", type=float, default=1800, help="compiling stops after about half of these"
    )
    arguments = parser.parse_args()
    device = default_device()
    card, machine = card_of(device), describe_machine(device)
    if card is None or card.interpreted != (arguments.size == "tiny"):
        parser.error("tuning needs a GPU, and --size=tiny needs TRITON_INTERPRET=1")
    dtype = torch.float16 if card.interpreted else benchmark_dtype(device)
    measured = f"{machine.device}, Triton {machine.versions['triton']}, {machine.date[:10]}"
    by_kernel = {kernel: contests(kernel, card.interpreted) for kernel in get_args(Kernel)}

    began = time.monotonic()
    everything = [contest for each in by_kernel.values() for contest in each]
    verdicts = screen(everything, card, dtype, COMPILING_SHARE * arguments.seconds)
    print(f"Compiled in {time.monotonic() - began:.0f} s")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rules: list[Rule] = []
    every_trial: list[Trial] = []
    for kernel, own_contests in by_kernel.items():
        won = []
        for contest in own_contests:
            trials = [Trial(tile, fault) for tile, fault in verdicts[contest].items()]
            for case in contest.cases:
                time_trials(trials, kernel, case, card, device, dtype)
            best = winner(trials)
            report(contest, trials, best, machine, arguments.folder)
            every_trial += trials
            won += [contest.rule(card, best.tile, measured)] if best else []
        # All or none: a wide rule without the narrow one before it would take over that one's jobs.
        if len(won) == len(own_contests):
            rules += won
            write_rules(arguments.folder / record.TILES, rules)

    timed = sum(not trial.fault for trial in every_trial)
    wrong = sum(trial.fault.startswith(WRONG) for trial in every_trial)
    print(
        f"{len(rules)} of {len(everything)} rules measured; {timed} of {len(every_trial)} tiles timed, {wrong} wrong"
    )
    return int(wrong > 0 or len(rules) < len(everything))


def report(contest: Contest, trials: list[Trial], best: Trial | None, machine: Machine, folder: Path) -> None:
    print(contest)
    with (folder / record.TILE_TIMES).open("a") as file:
        for trial in trials:
            line = {
                "contest": str(contest),
                **asdict(trial),
                "won": trial is best,
                "machine": asdict(machine),
            }
            print(json.dumps(line), file=file)
            times = ", ".join(f"{1000 * seconds:.3f} ms" for seconds in trial.seconds.values())
            print(f"  {'*' if trial is best else ' '} {tile_name(trial.tile):58} {trial.fault or times}")


if __name__ == "__main__":
    sys.exit(main())
