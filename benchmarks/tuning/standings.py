"""The contests that are decided, kept in a results folder, and the tile table that follows from them."""

import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from benchmarks.support import record
from benchmarks.support.machine import Machine
from benchmarks.tuning.contests import Contest, tile_name
from benchmarks.tuning.timing import LEAST_GAIN, Trial, winner
from fused_logprobs.gpu.cards import Card
from fused_logprobs.gpu.tiles import Kernel, Rule, Table, Tile, TorchRule, write_rules


class Standings:
    """Each decided contest's trials. The last of them is the torch backend's."""

    def __init__(
        self, folder: Path, contests: list[Contest], card: Card, machine: Machine, resume: bool
    ) -> None:
        self._folder, self._contests, self._card, self._machine = folder, contests, card, machine
        self._times = folder / record.TILE_TIMES
        self.trials: dict[str, list[Trial]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        if not resume:
            self._times.unlink(missing_ok=True)
        self._times.touch()
        for line in map(json.loads, self._times.read_text().splitlines()):
            tile = line["tile"] and Tile(**line["tile"])
            trial = Trial(tile, line["fault"], line["seconds"], line.get("host_late", False))
            self.trials.setdefault(line["contest"], []).append(trial)
        if self.trials:
            self._write_table()

    def undecided(self, kernel: Kernel) -> list[Contest]:
        return [each for each in self._contests if each.kernel == kernel and str(each) not in self.trials]

    def add(self, contest: Contest, trials: list[Trial]) -> None:
        self.trials[str(contest)] = trials
        best, machine = winner(trials), asdict(self._machine)
        lines = [
            {"contest": str(contest), **asdict(each), "won": each is best, "machine": machine}
            for each in trials
        ]
        with self._times.open("a") as file:
            # In one write, so that a run that is cut short leaves whole contests.
            file.write("".join(json.dumps(line) + "\n" for line in lines))
        self._write_table()
        print(contest)
        for trial in trials:
            times = ", ".join(f"{1000 * seconds:.3f} ms" for seconds in trial.seconds.values())
            late = " (host late)" if trial.host_late else ""
            print(
                f"  {'*' if trial is best else ' '} {tile_name(trial.tile):58} {trial.fault or times}{late}"
            )

    def table(self) -> Table:
        machine = self._machine
        measured = f"{machine.device}, Triton {machine.versions['triton']}, {machine.date[:10]}"
        rules = [rule for kernel in get_args(Kernel) for rule in self._rules(kernel, measured)]
        if len(rules) == len(self._contests) and self._torch_wins():
            return [TorchRule([self._card.arch], 16, measured), *rules]
        return [*rules]

    def _rules(self, kernel: Kernel, measured: str) -> list[Rule]:
        rules = []
        for contest in (each for each in self._contests if each.kernel == kernel):
            best = winner(self.trials.get(str(contest), []))
            if best is None:
                # A wider rule without the narrow one before it would take over that one's problems.
                break
            rules.append(contest.rule(self._card, best.tile, measured))
        return rules

    def _torch_wins(self) -> bool:
        """On average over the contests with many rows, which is how whole jobs call the op."""
        fields = [self.trials[str(each)] for each in self._contests if not each.max_rows]
        if any(trials[-1].fault for trials in fields):
            return False
        gains = [winner(trials).mean_seconds / trials[-1].mean_seconds for trials in fields]
        return statistics.geometric_mean(gains) > LEAST_GAIN

    def _write_table(self) -> None:
        if table := self.table():
            write_rules(self._folder / record.TILES, table)
