"""Check each contender's answer, then time all of a case's contenders in turns and record their rows."""

import gc
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import pytest
import torch

from benchmarks.support.machine import Machine
from benchmarks.support.measuring import (
    HEAD_START_SECONDS,
    Timing,
    device_time,
    peak_extra_bytes,
    wait_for,
    wall_time,
)
from benchmarks.support.rows import Entry, Figures, Row, RowStatus, write_row

Answer = TypeVar("Answer")
Size = Literal["tiny", "cpu", "gpu"]

# How long a contender's timed rounds last on average, within the limits on their number.
SECONDS_FOR_A_ROW: dict[Size, float] = {"tiny": 0.0, "cpu": 6.0, "gpu": 0.2}
FEWEST_ROUNDS: dict[Size, int] = {"tiny": 1, "cpu": 3, "gpu": 5}
MOST_ROUNDS = 50


class MissingError(Exception):
    """A contender cannot run here. The message says why, as in "needs a GPU"."""


class WrongAnswerError(AssertionError):
    """A contender ran, and its check failed."""


@dataclass
class Contender:
    """One function on one case, and what has been found out about it so far."""

    entry: Entry
    function: Callable[[], object]
    whole_job: bool
    fewest_rounds: int
    once: bool = False
    status: RowStatus = "ok"
    note: str = ""
    checked_seconds: float = 0.0
    peak_extra_bytes: int = 0
    error: float | None = None
    timings: list[Timing] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(timing.seconds for timing in self.timings)

    def withdraw(self, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            self.status = "out of memory"
            return
        if isinstance(error, ImportError | MissingError):
            self.status = "missing"
        else:
            self.status = "wrong answer" if isinstance(error, WrongAnswerError) else "failed"
        self.note = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@dataclass
class Bench:
    """Measures for a whole pytest session. A suite's tests get it as the `bench` fixture."""

    size: Size
    device: torch.device
    machine: Machine
    folder: Path | None
    rows: list[Row] = field(default_factory=list)
    waiting: list[Contender] = field(default_factory=list)
    """The present case's contenders, which `finish_case` will time."""

    def __call__(
        self,
        entry: Entry,
        function: Callable[[], Answer],
        check: Callable[[Answer], object],
        *,
        whole_job: bool = False,
        fewest_rounds: int | None = None,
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
            fewest_rounds: timed calls. A quick case gets more, and tiny sizes get one.
            once: for a long job. The checked call is the only one and gives the time, and there is no peak memory.
        """
        contender = Contender(entry, function, whole_job, fewest_rounds or FEWEST_ROUNDS[self.size], once)
        self.waiting.append(contender)
        try:
            return self._check(contender, check)
        except Exception as error:
            contender.withdraw(error)
            if contender.status in ("failed", "wrong answer"):
                raise
        # Outside the handler, whose traceback keeps the contender's tensors alive.
        gc.collect()
        torch.cuda.empty_cache()
        pytest.skip(f"{contender.status} {contender.note}".strip())

    def finish_case(self) -> None:
        """Time the waiting contenders and record their rows. Raise an error if one of them breaks meanwhile."""
        contenders, self.waiting = self.waiting, []
        sound = [each for each in contenders if each.status == "ok"]
        try:
            self._time_in_turns([each for each in sound if not each.once])
        finally:
            # After a CUDA error, or an interrupt, a sound contender may have no time. It then gets no row.
            for each in contenders:
                if each.status != "ok" or each.timings:
                    self._record(each, contenders)
        if failures := [f"{each.entry.contender}: {each.note}" for each in sound if each.status == "failed"]:
            pytest.fail("\n".join(failures), pytrace=False)

    @torch.no_grad()
    def _check(self, contender: Contender, check: Callable[[Answer], object]) -> None:
        answers = []

        def checked_call() -> None:
            timing = wall_time(lambda: answers.append(contender.function()), self.device)
            contender.checked_seconds = timing.seconds

        if not contender.whole_job:
            # Compilers and tuners take memory of their own.
            contender.function()
        if contender.once:
            checked_call()
            contender.timings = [Timing(contender.checked_seconds)]
        else:
            contender.peak_extra_bytes = peak_extra_bytes(checked_call, self.device)
        try:
            largest_error = check(answers.pop())
        except AssertionError as error:
            raise WrongAnswerError(str(error)) from error
        contender.error = largest_error if isinstance(largest_error, float) else None

    @torch.no_grad()
    def _time_in_turns(self, contenders: list[Contender]) -> None:
        """One call each in every round, so that a machine whose speed drifts is slower for all alike."""
        timings: list[list[Timing]] = [[] for _ in contenders]
        for turn in range(self._rounds(contenders)):
            # Each round starts one place on, so that no contender is always the first or the last.
            for place in np.roll(range(len(contenders)), -turn):
                each = contenders[place]
                # An earlier contender's CUDA error is raised here, and not held against this one.
                wait_for(self.device)
                try:
                    if each.status == "ok":
                        timer = wall_time if each.whole_job else device_time
                        timings[place].append(timer(each.function, self.device))
                except Exception as error:
                    each.withdraw(error)
        for each, own in zip(contenders, timings, strict=True):
            each.timings = own

    def _rounds(self, contenders: list[Contender]) -> int:
        if self.size == "tiny" or not contenders:
            return 1
        seconds = statistics.mean(each.checked_seconds for each in contenders) + HEAD_START_SECONDS
        fewest = max(each.fewest_rounds for each in contenders)
        return min(MOST_ROUNDS, max(fewest, int(SECONDS_FOR_A_ROW[self.size] / seconds)))

    def _record(self, contender: Contender, case: list[Contender]) -> None:
        figures = self._figures(contender, case) if contender.status == "ok" else None
        row = Row(contender.entry, contender.status, figures, contender.note, self.machine)
        self.rows.append(row)
        if self.folder:
            write_row(self.folder, row)

    def _figures(self, contender: Contender, case: list[Contender]) -> Figures:
        entry, seconds = contender.entry, contender.seconds
        yardstick = {each.entry.contender: each for each in case if each.status == "ok"}.get(entry.yardstick)
        low, high = np.percentile([timing.seconds for timing in contender.timings], [25, 75]).tolist()
        # On a CPU the checked call runs under a profiler, which slows it.
        first_call_counts = contender.whole_job and self.device.type == "cuda"
        return Figures(
            seconds=seconds,
            spread=(high - low) / seconds,
            rounds=len(contender.timings),
            peak_extra_bytes=contender.peak_extra_bytes,
            ratio=seconds / yardstick.seconds if yardstick else None,
            tflops=entry.flops / seconds / 1e12 if entry.flops else None,
            tokens_per_second=entry.tokens / seconds if entry.tokens else None,
            error=contender.error,
            late_rounds=sum(timing.host_late for timing in contender.timings),
            first_seconds=contender.checked_seconds if first_call_counts else None,
        )
