"""Rows, gathered by the device that gave them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.support.rows import Row, read_rows

CaseRows = dict[str, Row]
"""Each contender's row."""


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


def time_ratio(case: CaseRows, contender: str, yardstick: str) -> float | None:
    """One's time over the other's, if both were measured in the same run."""
    top, bottom = case.get(contender), case.get(yardstick)
    if top and bottom and top.figures and bottom.figures and top.machine.date == bottom.machine.date:
        return top.figures.seconds / bottom.figures.seconds
    return None


def facts(case: CaseRows) -> dict[str, Any]:
    return next(iter(case.values())).entry.facts
