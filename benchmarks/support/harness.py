"""Check a contender's answer, then measure it and record a row. Suites get a `Bench` as the `bench` fixture."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import pytest
import torch

from benchmarks.support.machine import Machine
from benchmarks.support.measuring import device_seconds, peak_extra_bytes, wall_seconds
from benchmarks.support.rows import Entry, Figures, Row, RowStatus, write_row

Answer = TypeVar("Answer")
Size = Literal["tiny", "cpu", "gpu"]

# How long the timed rounds of one row last, within the limits on their number.
SECONDS_FOR_A_ROW: dict[Size, float] = {"tiny": 0.0, "cpu": 6.0, "gpu": 0.2}
MOST_ROUNDS = 50


class MissingError(Exception):
    """A contender cannot run here. The message says why, as in "needs a GPU"."""


@dataclass
class Stopwatch:
    """pytest-benchmark's timer. It moves only by what `add` is given, so a round can be timed on the device."""

    seconds: float = 0.0
    __name__ = "stopwatch"

    def __call__(self) -> float:
        return self.seconds

    def add(self, seconds: float) -> None:
        self.seconds += seconds


@dataclass
class Session:
    """What all the rows of one pytest session share."""

    size: Size
    device: torch.device
    machine: Machine
    folder: Path | None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    rows: dict[tuple[str, str, str], Row] = field(default_factory=dict)

    def record(self, entry: Entry, status: RowStatus, figures: Figures | None = None, note: str = "") -> Row:
        row = self.rows[entry.key] = Row(entry, status, figures, note, self.machine)
        if self.folder:
            write_row(self.folder, row)
        return row

    def ratio(self, entry: Entry, seconds: float) -> float | None:
        if entry.yardstick == entry.contender:
            return 1.0
        yardstick = self.rows.get((entry.suite, entry.case, entry.yardstick or ""))
        return seconds / yardstick.figures.seconds if yardstick and yardstick.figures else None


@dataclass(frozen=True)
class Bench:
    session: Session
    benchmark: Any
    """pytest-benchmark's fixture, which serves one measurement for each test."""

    def __call__(
        self,
        entry: Entry,
        function: Callable[[], Answer],
        check: Callable[[Answer], object],
        *,
        whole_job: bool = False,
        fewest_rounds: int = 5,
    ) -> Row:
        """Measure `function` without gradients, and record its row whatever happens.

        Args:
            function: does the work once. Import a peer inside it: an ImportError or a `MissingError` gives a
                "missing" row, and lack of GPU memory an "out of memory" one. Both skip the test.
            check: asserts that the first call's answer is right. If not, the row says so and the test fails.
                It may return the largest error, for the row.
            whole_job: time by the wall clock, host and all, and not the device alone. Such a call is long,
                so the checked one also gives the peak memory: do any set-up beforehand.
            fewest_rounds: timed calls. A quick function gets more, and tiny sizes get one.
        """
        # Or pytest-benchmark warns of each contender that is not timed.
        self.benchmark.skipped = True
        try:
            with torch.no_grad():
                return self.session.record(
                    entry, "ok", self._measure(entry, function, check, whole_job, fewest_rounds)
                )
        except (ImportError, MissingError) as error:
            row = self.session.record(entry, "missing", note=_first_line(error))
        except (torch.OutOfMemoryError, MemoryError):
            row = self.session.record(entry, "out of memory")
        except Exception as error:
            status: RowStatus = "wrong answer" if isinstance(error, _WrongAnswerError) else "failed"
            self.session.record(entry, status, note=_first_line(error))
            raise
        # Outside the handler, whose traceback keeps the contender's tensors alive.
        gc.collect()
        torch.cuda.empty_cache()
        pytest.skip(f"{row.status} {row.note}".strip())

    def _measure(
        self,
        entry: Entry,
        function: Callable[[], Answer],
        check: Callable[[Answer], object],
        whole_job: bool,
        fewest_rounds: int,
    ) -> Figures:
        device, size = self.session.device, self.session.size
        answers: list[Answer] = []
        estimate = 0.0

        def checked_call() -> None:
            nonlocal estimate
            estimate = wall_seconds(lambda: answers.append(function()), device)

        if not whole_job:
            # Compilers and tuners take memory of their own.
            function()
        peak = peak_extra_bytes(checked_call, device)
        try:
            largest_error = check(answers.pop())
        except AssertionError as error:
            raise _WrongAnswerError(str(error)) from error

        rounds = min(MOST_ROUNDS, max(fewest_rounds, int(SECONDS_FOR_A_ROW[size] / estimate)))
        timer = wall_seconds if whole_job else device_seconds
        self.benchmark.group = f"{entry.suite}: {entry.case}"
        self.benchmark.pedantic(
            lambda: self.session.stopwatch.add(timer(function, device)),
            rounds=1 if size == "tiny" else rounds,
        )
        stats = self.benchmark.stats.stats
        return Figures(
            seconds=stats.median,
            spread=stats.iqr / stats.median,
            rounds=stats.rounds,
            peak_extra_bytes=peak,
            ratio=self.session.ratio(entry, stats.median),
            tflops=entry.flops / stats.median / 1e12 if entry.flops else None,
            tokens_per_second=entry.tokens / stats.median if entry.tokens else None,
            error=largest_error if isinstance(largest_error, float) else None,
        )


class _WrongAnswerError(AssertionError):
    pass


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
