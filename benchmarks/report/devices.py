"""Rows, gathered by the device that gave them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.support.rows import Row, read_rows

# On a shared machine, one slow call can move a ratio of fewer rounds.
ROUNDS_FOR_A_RATIO = 5

CaseRows = dict[str, Row]
"""Each contender's row."""


class TooFewRoundsError(Exception):
    """A ratio of times would rest on fewer than `ROUNDS_FOR_A_RATIO` rounds."""


@dataclass(frozen=True)
class Device:
    """A CPU or a GPU, with the rows that were measured on it."""

    name: str
    kind: str
    rows: tuple[Row, ...] = ()

    def cases(self, suite: str) -> dict[str, CaseRows]:
        cases: dict[str, CaseRows] = {}
        for row in self.rows:
            if row.entry.suite == suite:
                cases.setdefault(row.entry.case, {})[row.entry.contender] = row
        return cases


def read_devices(folders: Iterable[Path]) -> list[Device]:
    """CPUs first. Where two folders hold the same row for one device, the later run's stands."""
    found: dict[tuple[str, str], dict[tuple[str, str, str], Row]] = {}
    for row in (row for folder in folders for row in read_rows(folder)):
        rows = found.setdefault((row.machine.kind, row.machine.device), {})
        rows[row.entry.key] = max(row, rows.get(row.entry.key, row), key=lambda each: each.machine.date)
    return [Device(name, kind, tuple(rows.values())) for (kind, name), rows in sorted(found.items())]


def time_ratio(case: CaseRows, contender: str, *yardsticks: str) -> float | None:
    """A contender's time over the fastest yardstick's, if all were measured in the same run."""
    top = case.get(contender)
    bottoms = [case[name] for name in yardsticks if name in case and case[name].stats]
    if not (top and top.stats and {row.machine.date for row in bottoms} == {top.machine.date}):
        return None
    if min(row.stats["rounds"] for row in (top, *bottoms)) < ROUNDS_FOR_A_RATIO:
        raise TooFewRoundsError
    return top.stats["median"] / min(row.stats["median"] for row in bottoms)


def shown_ratio(case: CaseRows, contender: str, *yardsticks: str) -> float | None:
    """For a table or a plot, which leaves out a ratio of too few rounds."""
    try:
        return time_ratio(case, contender, *yardsticks)
    except TooFewRoundsError:
        return None


def facts(case: CaseRows) -> dict[str, Any]:
    return next(iter(case.values())).entry.facts
