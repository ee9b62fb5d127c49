"""board.json, which lists a leaderboard's rows. Their scores are in the run folders that it names."""

import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.overwriting import is_row_folder


def is_local_name(name: str) -> bool:
    """Whether a model's name is a path here, and no name on the hub."""
    return name.startswith((".", "~")) or Path(name).is_absolute() or os.path.exists(name)  # noqa: PTH110


@dataclass(frozen=True)
class SavedRow:
    """One model of a leaderboard. It has a folder in models/, or else an error."""

    model: str
    is_local: bool = False
    # The same for every way to name the model.
    key: str | None = None
    folder: str | None = None
    error: str | None = None
    is_noise_floor: bool = False
    # A digest of the ids and groups that the text had. An earlier release kept none.
    digest: str | None = None

    def is_same_model(self, other: "SavedRow") -> bool:
        if self.is_noise_floor or other.is_noise_floor:
            return self.is_noise_floor == other.is_noise_floor
        return any(
            getattr(self, name) is not None and getattr(self, name) == getattr(other, name)
            for name in ("model", "key", "folder")
        )


@dataclass(frozen=True)
class RowFacts:
    """What a row's folder says besides its run. It is known only while the model is loaded."""

    version: str | None = None
    # False if its hidden size is not the base's, so that it cannot be a copy.
    has_base_shape: bool = True
    # The rest are for a model that was scored alone. The base's run is named from the leaderboard's folder.
    base_run: str | None = None
    is_by_byte: bool = False
    has_other_ids: bool = False

    @classmethod
    def read(cls, folder: Path) -> "RowFacts":
        with files.reading(path := folder / files.SOURCE):
            return cls(**files.read_json(path)) if path.exists() else cls()

    def write(self, folder: Path) -> None:
        files.write_json(folder / files.SOURCE, asdict(self), folder)


@dataclass(frozen=True)
class SavedBoard:
    """A leaderboard as its last call left it."""

    base: SavedRow
    base_result: dict[str, Any]
    rows: tuple[SavedRow, ...] = ()
    # The name that loads the base from any working directory, and its revision. A live model has none.
    base_name: str | None = None
    base_revision: str | None = None
    text: str | None = None
    kl: bool = True
    rank_by: str | None = None
    by_position: bool = False

    @classmethod
    def read(cls, folder: Path) -> "SavedBoard | None":
        with files.reading(path := folder / files.BOARD):
            if not path.exists():
                return cls._list_folders(folder)
            saved = files.read_json(path)
            rows = tuple(SavedRow(**row) for row in saved["rows"])
            # Deleting a row's folder takes it off the board.
            rows = tuple(
                row for row in rows if not row.folder or (folder / files.MODELS / row.folder).exists()
            )
            return replace(cls(**saved), base=SavedRow(**saved["base"]), rows=rows)

    @classmethod
    def _list_folders(cls, folder: Path) -> "SavedBoard | None":
        """The board of a release that listed no rows: the latest comparison of each model."""
        paths = sorted(folder.glob(f"{files.MODELS}/*/{files.RESULT}"), key=lambda it: it.stat().st_mtime_ns)
        results = {
            path.parent.name: files.read_json(path) for path in paths if is_row_folder(path.parent.name)
        }
        latest = {it["other"]["model"]: name for name, it in results.items() if "other" in it}
        if not latest:
            return None
        has_own_base = (folder / files.BASE / files.RESULT).exists()
        base = read_result(folder / files.BASE) if has_own_base else results[[*latest.values()][-1]]["base"]
        rows = tuple(
            SavedRow(model, is_local_name(model), folder=name)
            for model, name in latest.items()
            if has_own_base or results[name]["base"]["model"] == base["model"]
        )
        return cls(SavedRow(base["model"], is_local_name(base["model"])), base, rows)

    def write(self, folder: Path) -> None:
        files.write_json(folder / files.BOARD, asdict(self), folder)

    def with_earlier_rows(self, earlier: "SavedBoard | None") -> "SavedBoard":
        """This board, and after its rows those of the other models that were scored against the same base."""
        if earlier is None or not self._has_same_base(earlier):
            return self
        kept = (row for row in earlier.rows if row.folder and not any(map(row.is_same_model, self.rows)))
        # A relative path that has been deleted since looks like a name on the hub.
        local = {row.model for row in (earlier.base, *earlier.rows) if row.is_local}
        base, *rows = (
            replace(it, is_local=it.is_local or it.model in local) for it in (self.base, *self.rows)
        )
        return replace(self, base=base, rows=(*rows, *kept))

    def _has_same_base(self, other: "SavedBoard") -> bool:
        """A base that was scored again, to mend its reference, may differ by rounding."""
        first, second = self.base_result, other.base_result
        is_close = math.isclose(float(first["nll"]), float(second["nll"]), rel_tol=1e-6)
        return is_close and first["signature"] == second["signature"]
