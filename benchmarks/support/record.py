"""The files of a results folder, and its record of what ran where."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

RUN = "run.json"
LOG = "log.txt"
TILES = "tiles.json"
TILE_TIMES = "tile_times.jsonl"

StepStatus = Literal["passed", "failed", "out of time", "not started"]


@dataclass(frozen=True)
class Outcome:
    step: str
    status: StepStatus
    seconds: int
    summary: str


@dataclass
class Record:
    folder: Path
    machine: dict[str, Any]
    """The fields of a `Machine`."""
    outcomes: list[Outcome]
    """In the order in which the steps ran, those of earlier commands included."""

    @classmethod
    def begin(cls, folder: Path, machine: Any) -> "Record":
        run = cls(folder, asdict(machine), [])
        if (folder / RUN).exists():
            earlier = cls.read(folder)
            if earlier.machine["device"] != machine.device:
                raise SystemExit(
                    f"{folder} holds results from {earlier.machine['device']}. Name another folder."
                )
            run.outcomes = earlier.outcomes
        folder.mkdir(parents=True, exist_ok=True)
        run._write()
        return run

    @classmethod
    def read(cls, folder: Path) -> "Record":
        saved = json.loads((folder / RUN).read_text())
        return cls(folder, saved["machine"], [Outcome(**each) for each in saved["steps"]])

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self._write()

    def _write(self) -> None:
        saved = {"machine": self.machine, "steps": [asdict(each) for each in self.outcomes]}
        (self.folder / RUN).write_text(json.dumps(saved, indent=1) + "\n")
