"""Which steps a results folder still needs, and what each may keep of an earlier call's work."""

import json
from dataclasses import dataclass

from benchmarks.support.record import Outcome, Record, StepStatus, write_atomically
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
        """Record the step as cut short, which stands if this call is killed, and say which tests to leave out."""
        left_out = self._finished_tests(step.name)
        if step.prepares:
            left_out = {test: True for name in step.prepares for test in self._finished_tests(name)}
        self.record.finished_tests[step.name] = left_out
        self.record.add(
            Outcome(step.name, "out of time", 0, "the call was killed", self.setting.tiles_digest())
        )
        write_atomically(self.setting.progress, json.dumps(left_out))

    def finish(self, step: Step, outcome: Outcome) -> None:
        self.repeats.discard(outcome.step)
        self.record.outcomes[-1] = outcome
        self.record.collect_progress()
        if step.prepares:
            del self.record.finished_tests[step.name]
        if not any(map(self.is_due, self.steps)):
            self.record.forget_finished_steps_tests()

    def _finished_tests(self, name: str) -> dict[str, bool]:
        status = self.status(name)
        starts_anew = status == "not started" or (name in self.repeats and status != "out of time")
        return {} if starts_anew else self.record.finished_tests.get(name, {})
