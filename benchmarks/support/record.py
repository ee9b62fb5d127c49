"""The files of a results folder, and its record of what ran where."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

RUN = "run.json"
LOG = "log.txt"
# Until all steps are finished: for each, the tests that it has finished and whether each passed.
PROGRESS = "progress.json"
RESULTS = "benchmarks.json"
TILES = "tiles.json"
TILE_TIMES = "tile_times.jsonl"

StepStatus = Literal["passed", "failed", "out of time", "not started"]


@dataclass(frozen=True)
class Outcome:
    """How one step ended in one call."""

    step: str
    status: StepStatus
    seconds: int
    summary: str
    tiles: str = ""
    """A digest of the tuned table that it ran on, or "shipped"."""


@dataclass
class Record:
    """What run.json holds."""

    folder: Path
    machine: dict[str, Any]
    """The fields of a `Machine`."""
    outcomes: list[Outcome]
    """In the order in which the steps ran, those of earlier calls included."""

    @classmethod
    def begin(cls, folder: Path, machine: Any, earlier: Path | None = None) -> "Record":
        """Go on from what `folder` holds, or from a copy of the `earlier` folder."""
        source = folder if earlier is None else earlier
        if earlier and not (earlier / RUN).exists():
            raise SystemExit(f"{earlier} has no {RUN}, so it is not an earlier call's folder.")
        if source != folder and (folder / RUN).exists():
            raise SystemExit(
                f"{folder} holds results already. Go on from them without --from, or name another folder."
            )
        record = cls.read(source) if (source / RUN).exists() else cls(folder, asdict(machine), [])
        if record.machine["device"] != machine.device:
            raise SystemExit(f"{source} holds results from {record.machine['device']}. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if source != folder:
            for path in filter(Path.is_file, source.iterdir()):
                # Contents alone, since the earlier files may be read-only.
                shutil.copyfile(path, folder / path.name)
        record.folder, record.machine = folder, asdict(machine)
        record.write()
        return record

    @classmethod
    def read(cls, folder: Path) -> "Record":
        saved = json.loads((folder / RUN).read_text())
        return cls(folder, saved["machine"], [Outcome(**each) for each in saved["steps"]])

    def last_started(self, step: str) -> Outcome | None:
        started = [each for each in self.outcomes if each.step == step and each.status != "not started"]
        return started[-1] if started else None

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self.write()

    def write(self) -> None:
        saved = {"machine": self.machine, "steps": [asdict(each) for each in self.outcomes]}
        write_atomically(self.folder / RUN, json.dumps(saved, indent=1))


def write_atomically(path: Path, text: str) -> None:
    """A process that is killed leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(text + "\n")
    draft.replace(path)
