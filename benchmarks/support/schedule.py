"""Which steps a results folder still needs, and what each may keep of an earlier call's work."""

import json
from dataclasses import dataclass

from benchmarks.support.record import PROGRESS, Outcome, Record, StepStatus, write_atomically
from benchmarks.support.steps import TUNING, Setting, Step


@dataclass
class Schedule:
    """The chosen steps, held against a folder's record. Its answers change as steps finish."""

    steps: list[Step]
    record: Record
    setting: Setting
    repeats: set[str]
    """The steps to run once more, even if they are finished."""

    def is_due(self, step: Step) -> bool:
        if step.name in self.repeats:
            return True
        if step.prepares:
            # Its work lies in the compilers' caches, which a later call's machine may not have.
            return any(self.is_due(each) for each in self.steps if each.name in step.prepares)
        return self.status(step.name) in ("not started", "out of time")

    def status(self, name: str) -> StepStatus:
        """How the step last ended. One that ran on other tiles than the folder's present ones starts anew."""
        outcome = self.record.last_started(name)
        if outcome and (name == TUNING or outcome.tiles == self.setting.tiles_digest()):
            return outcome.status
        return "not started"

    def start(self, step: Step) -> None:
        """Say which tests to leave out, and record the step as cut short, which stands if this call is killed."""
        path = self.setting.folder / PROGRESS
        progress = json.loads(path.read_text()) if path.exists() else {}
        kept = {name: tests for name, tests in progress.items() if not self._starts_anew(name)}
        left_out = kept.get(step.name, {})
        if step.prepares:
            left_out = {test: True for name in step.prepares for test in kept.get(name, {})}
        write_atomically(path, json.dumps(kept | {step.name: left_out}))
        self.record.add(Outcome(step.name, "out of time", 0, "killed", self.setting.tiles_digest()))

    def finish(self, outcome: Outcome) -> None:
        self.repeats.discard(outcome.step)
        self.record.outcomes[-1] = outcome
        self.record.write()
        cut_short = any(self.status(each.step) == "out of time" for each in self.record.outcomes)
        if not cut_short and not any(map(self.is_due, self.steps)):
            (self.setting.folder / PROGRESS).unlink()

    def _starts_anew(self, name: str) -> bool:
        status = self.status(name)
        return status == "not started" or (name in self.repeats and status != "out of time")
