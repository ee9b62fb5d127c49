"""Check each contender's answer, time a case's contenders in turns, and give the samples to pytest-benchmark."""

import gc
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.stats import Metadata

from benchmarks.support import measuring
from benchmarks.support.machine import Machine
from benchmarks.support.rows import Entry, Row

Size = Literal["tiny", "cpu", "gpu"]

# A quick case gets more rounds than the fewest, until a contender's rounds last this long on average.
SECONDS_FOR_A_ROW: dict[Size, float] = {"tiny": 0.0, "cpu": 6.0, "gpu": 0.2}
MOST_ROUNDS = 50
# Results are committed, so a note keeps only the last part of a path.
_FOLDERS = re.compile(r"(?<![\w:/])/(?:[\w.+-]+/)+")


class MissingError(Exception):
    """A contender cannot run here. The message says why, as in "needs a GPU"."""


@dataclass
class Contender:
    """One test's function, its `benchmark` fixture, and what has been measured of it so far."""

    row: Row
    benchmark: BenchmarkFixture
    function: Callable[[], Any]
    whole_job: bool
    once: bool
    checked_seconds: float = 0.0
    timings: list[measuring.Timing] = field(default_factory=list)

    def withdraw(self, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            self.row.status = "out of memory"
            return
        if isinstance(error, ImportError | MissingError):
            self.row.status = "missing"
        elif self.row.status == "ok":
            self.row.status = "failed"
        self.row.note = _FOLDERS.sub("", (str(error).strip().splitlines() or [type(error).__name__])[0])[:200]

    def hand_over(self) -> Metadata:
        """After an interrupt or another's CUDA error, a sound contender may have no time. It then gets no row."""
        self.row.late_rounds = sum(timing.host_late for timing in self.timings)
        if self.timings or self.row.status != "ok":
            self.benchmark.extra_info.update(asdict(self.row))
            del self.benchmark.extra_info["stats"]
        for timing in self.timings:
            self.benchmark.stats.update(timing.seconds)
        self.benchmark.has_error = not self.timings
        return self.benchmark.stats


@dataclass(frozen=True)
class Bench:
    """The `bench` fixture, which enters one test's contender in its case."""

    benchmark: BenchmarkFixture
    device: torch.device
    machine: Machine
    waiting: list[Contender]
    """The case's contenders so far."""

    def __call__(
        self,
        entry: Entry,
        function: Callable[[], Any],
        check: Callable[[Any], object],
        *,
        whole_job: bool = False,
        once: bool = False,
    ) -> None:
        """Check `function` now, and enter it for timing. It runs without gradients, and always gets a row.

        Args:
            function: does the work once. Import a peer inside it: an ImportError or a `MissingError` gives a
                "missing" row, and lack of GPU memory an "out of memory" one. Both skip the test.
            check: asserts that the first call's answer is right. If not, the row says so and the test fails.
                It may return the largest error, for the row.
            whole_job: time by the wall clock, host and all, and not the device alone. Such a call is long,
                so the checked one also gives the peak memory: do any set-up beforehand.
            once: for a long call that is run for its memory or its counts. The checked call gives the only
                sample, so the report takes no ratio of its time.
        """
        contender = Contender(Row(entry, self.machine), self.benchmark, function, whole_job, once)
        self.benchmark.group = f"{entry.suite}: {entry.case}"
        try:
            # This enters the test in pytest-benchmark's session, whose own loop cannot take turns.
            self.benchmark.pedantic(self._check, (contender, check))
            return
        except Exception as error:
            contender.withdraw(error)
            if contender.row.status in ("failed", "wrong answer"):
                raise
        finally:
            if self.benchmark.enabled:
                # The check's time is no sample. A benchmark with an error is not saved, should the run end here.
                self.benchmark.stats.stats.data.clear()
                self.benchmark.has_error = True
                self.waiting.append(contender)
        if contender.row.status == "out of memory":
            # Outside the handler, whose traceback keeps the contender's tensors alive.
            gc.collect()
            torch.cuda.empty_cache()
        pytest.skip(f"{contender.row.status} {contender.row.note}".strip())

    @torch.no_grad()
    def _check(self, contender: Contender, check: Callable[[Any], object]) -> None:
        answers, row = [], contender.row

        def checked_call() -> None:
            timing = measuring.wall_time(lambda: answers.append(contender.function()), self.device)
            contender.checked_seconds = timing.seconds

        if not contender.whole_job:
            # Compilers and tuners take memory of their own.
            contender.function()
        row.peak_extra_bytes = measuring.peak_extra_bytes(checked_call, self.device)
        try:
            largest_error = check(answers.pop())
        except AssertionError:
            row.status = "wrong answer"
            raise
        row.error = largest_error if isinstance(largest_error, float) else None
        if contender.once:
            contender.timings = [measuring.Timing(contender.checked_seconds)]
        # On a CPU the checked call runs under a profiler, which slows it.
        elif contender.whole_job and self.device.type == "cuda":
            row.first_seconds = contender.checked_seconds


@torch.no_grad()
def time_in_turns(case: list[Contender], device: torch.device, size: Size, fewest_rounds: int) -> None:
    """One call each in every round, so that a machine whose speed drifts is slower for all alike."""
    sound = [each for each in case if each.row.status == "ok" and not each.once]
    if not sound:
        return
    seconds = sum(each.checked_seconds for each in sound) / len(sound) + measuring.HEAD_START_SECONDS
    timings: list[list[measuring.Timing]] = [[] for _ in sound]
    for turn in range(max(fewest_rounds, min(MOST_ROUNDS, int(SECONDS_FOR_A_ROW[size] / seconds)))):
        # Each round starts one place on, so that no contender is always the first or the last.
        for place in ((turn + step) % len(sound) for step in range(len(sound))):
            each = sound[place]
            # An earlier contender's CUDA error is raised here, and not held against this one.
            measuring.wait_for(device)
            try:
                if each.row.status == "ok":
                    timer = measuring.wall_time if each.whole_job else measuring.device_time
                    timings[place].append(timer(each.function, device))
            except Exception as error:
                each.withdraw(error)
    for each, own in zip(sound, timings, strict=True):
        each.timings = own if each.row.status == "ok" else []
    if failed := [each.row for each in sound if each.row.status == "failed"]:
        pytest.fail("\n".join(f"{row.entry.contender}: {row.note}" for row in failed), pytrace=False)
