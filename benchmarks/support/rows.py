"""A row of results, and its place in pytest-benchmark's JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.support.machine import Machine
from benchmarks.support.record import RESULTS, write_atomically

# pytest-benchmark lists only what has a time. The other rows go in a list of ours, which it ignores.
UNTIMED = "untimed"

RowStatus = Literal["ok", "missing", "out of memory", "wrong answer", "failed"]


@dataclass(frozen=True)
class Entry:
    """What is measured. The first three fields name a row."""

    suite: str
    case: str
    contender: str
    yardstick: str | None = None
    """The contender that this one's speed is shown relative to, in a table of whole jobs."""
    flops: int | None = None
    tokens: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """JSON values: the case's sizes, and whatever the test counts or measures until its case has been timed."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.suite, self.case, self.contender


@dataclass
class Row:
    """One contender on one case. All but `stats` is saved as the benchmark's `extra_info`."""

    entry: Entry
    machine: Machine
    status: RowStatus = "ok"
    note: str = ""
    """Why the status is not "ok"."""
    peak_extra_bytes: int = 0
    error: float | None = None
    """The largest that the check found, in nats."""
    late_rounds: int = 0
    """In how many rounds the GPU began before the host had queued the whole call."""
    first_seconds: float | None = None
    """A whole job's first call on a GPU, which also compiles kernels and builds cuDNN's plans."""
    stats: dict[str, Any] = field(default_factory=dict)
    """pytest-benchmark's: "median", "iqr", "rounds" and so on. Empty unless the status is "ok"."""


def read_rows(folder: Path) -> list[Row]:
    saved = _load(folder)
    return [_parse(each) for name in ("benchmarks", UNTIMED) for each in saved.get(name, [])]


def merge_json(folder: Path, new: dict[str, Any]) -> None:
    """Add pytest-benchmark's JSON to the folder's. A row replaces the one of the same name."""
    saved, keys = _load(folder), {_parse(each).entry.key for each in new["benchmarks"] + new[UNTIMED]}
    merged = {
        name: [each for each in saved.get(name, []) if _parse(each).entry.key not in keys] + new[name]
        for name in ("benchmarks", UNTIMED)
    }
    write_atomically(folder / RESULTS, json.dumps(new | merged, separators=(",", ":")))


def _load(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RESULTS).read_text()) if (folder / RESULTS).exists() else {}


def _parse(benchmark: dict[str, Any]) -> Row:
    info = benchmark["extra_info"]
    nested = {"entry": Entry(**info["entry"]), "machine": Machine(**info["machine"])}
    return Row(**info | nested | {"stats": benchmark.get("stats", {})})
