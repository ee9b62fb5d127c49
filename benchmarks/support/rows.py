"""Measured figures as data: one JSON line for each contender on each case."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.support.machine import Machine

ROWS_FILE = "rows.jsonl"

RowStatus = Literal["ok", "missing", "out of memory", "wrong answer", "failed"]


@dataclass(frozen=True)
class Entry:
    """What is measured. The first three fields name a row, and are printed as they stand."""

    suite: str
    case: str
    contender: str
    yardstick: str | None = None
    """The contender whose time on this case the row's `ratio` is taken against."""
    flops: int | None = None
    tokens: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Whatever else describes the case, such as its sizes and dtype. JSON values only."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.suite, self.case, self.contender


@dataclass(frozen=True)
class Figures:
    """What was measured of one contender on one case."""

    seconds: float
    """The median of the rounds."""
    spread: float
    """Their interquartile range over their median."""
    rounds: int
    peak_extra_bytes: int
    ratio: float | None
    """`seconds` over the yardstick's, in the same run."""
    tflops: float | None
    tokens_per_second: float | None
    error: float | None = None
    """The largest that the check found, in nats."""
    late_rounds: int = 0
    """In how many rounds the GPU began before the host had queued the whole call."""
    first_seconds: float | None = None
    """A whole job's first call on a GPU, which also compiles kernels and builds cuDNN's plans."""


@dataclass(frozen=True)
class Row:
    """One line of a results folder's rows."""

    entry: Entry
    status: RowStatus
    figures: Figures | None
    """Present when the status is "ok"."""
    note: str
    """Why the status is not "ok"."""
    machine: Machine


def read_rows(folder: Path) -> list[Row]:
    path = folder / ROWS_FILE
    return [_parse(json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def write_row(folder: Path, row: Row) -> None:
    """Add the row, or replace the one of the same name. A run that is killed leaves a whole file."""
    rows = {each.entry.key: each for each in [*read_rows(folder), row]}
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{ROWS_FILE}.draft"
    draft.write_text("".join(json.dumps(asdict(each)) + "\n" for each in rows.values()))
    draft.replace(folder / ROWS_FILE)


def _parse(line: dict[str, Any]) -> Row:
    figures = line["figures"] and Figures(**line["figures"])
    return Row(Entry(**line["entry"]), line["status"], figures, line["note"], Machine(**line["machine"]))
