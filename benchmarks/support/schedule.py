"""Which steps a results folder still needs, and what each may keep of an earlier call's work."""

from dataclasses import dataclass

from benchmarks.support.record import Outcome, Record, StepStatus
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

    def tests_to_leave_out(self, step: Step) -> dict[str, bool]:
        """Each with whether it passed."""
        if step.prepares:
            return {test: True for name in step.prepares for test in self._finished_tests(name)}
        return self._finished_tests(step.name)

    def add(self, outcome: Outcome, finished_tests: dict[str, bool]) -> None:
        self.repeats.discard(outcome.step)
        self.record.finished_tests[outcome.step] = finished_tests
        self.record.add(outcome)
        if not any(map(self.is_due, self.steps)):
            self.record.forget_finished_steps_tests()

    def _finished_tests(self, name: str) -> dict[str, bool]:
        status = self.status(name)
        starts_anew = status == "not started" or (name in self.repeats and status != "out of time")
        return {} if starts_anew else self.record.finished_tests.get(name, {})
