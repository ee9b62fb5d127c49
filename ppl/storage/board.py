"""board.json, which lists a leaderboard's rows. Their scores are in the run folders that it names."""

import math
import os
import re
from dataclasses import asdict, dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.overwriting import is_row_folder


def is_local_name(name: str) -> bool:
    """Whether a model's name is a path here, and no name on the hub."""
    return name.startswith((".", "~")) or Path(name).is_absolute() or os.path.exists(name)  # noqa: PTH110


def is_hub_model(name: str) -> bool:
    """Whether the name has resolved on the hub. A relative path that is gone looks like such a name too."""
    repository = "--".join(["models", *re.split("[@ ]", name)[0].split("/")[:2]])
    return not is_local_name(name) and os.path.isdir(Path(constants.HF_HUB_CACHE, repository, "snapshots"))  # noqa: PTH112


@dataclass(frozen=True)
class SavedRow:
    """One model of a leaderboard. It has a folder in models/, or else an error."""

    model: str
    is_local: bool = False
    # The same for every way to name the model: its whole path, its name on the hub, or a live one's label and weights.
    key: str | None = None
    folder: str | None = None
    error: str | None = None
    is_noise_floor: bool = False
    # A digest of the groups that the text had. An earlier release kept none, and no key.
    digest: str | None = None

    def is_same_model(self, other: "SavedRow") -> bool:
        if self.is_noise_floor or other.is_noise_floor:
            return self.is_noise_floor == other.is_noise_floor
        if self.folder and self.folder == other.folder:
            return True
        return self.key == other.key if self.key and other.key else self.model == other.model

    def named_apart(self, taken: set[str]) -> "SavedRow":
        """This row under a label that is not taken: more of its path, or else a number."""
        parts = Path(self.key).parts if self.is_local and self.key and Path(self.key).is_absolute() else ()
        longer = (str(Path(*parts[-it:])) for it in range(len(Path(self.model).parts) + 1, len(parts)))
        stem = re.sub(r" \(\d+\)$", "", self.model)
        labels = chain(longer, (f"{stem} ({number})" for number in count(2)))
        return replace(self, model=next(label for label in labels if label not in taken))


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
    group_by: tuple[str, ...] = ()
    last_turn: bool = False
    # The folders in which any call has named a text or a model. Warnings may hold them, and a model card must not.
    private_folders: tuple[str, ...] = ()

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
            saved = {name: tuple(it) if isinstance(it, list) else it for name, it in saved.items()}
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
        last = results[[*latest.values()][-1]]
        base = read_result(folder / files.BASE) if has_own_base else last["base"]
        rows = tuple(
            SavedRow(model, not is_hub_model(model), folder=name)
            for model, name in latest.items()
            if has_own_base or results[name]["base"]["model"] == base["model"]
        )
        base_row = SavedRow(base["model"], not is_hub_model(base["model"]))
        return cls(base_row, base, rows, group_by=tuple(last.get("groups") or ()))

    def write(self, folder: Path) -> None:
        files.write_json(folder / files.BOARD, asdict(self), folder)

    def with_earlier_rows(self, earlier: "SavedBoard | None") -> "SavedBoard":
        """This board, and after its rows those of the other models that were scored against the same base."""
        if earlier is None or not self.has_same_base(earlier):
            return self
        kept = [row for row in earlier.rows if row.folder and not any(map(row.is_same_model, self.rows))]
        # A relative path may have been named from another working directory.
        local = {row.model for row in (earlier.base, *earlier.rows) if row.is_local}
        base, *rows = (
            replace(it, is_local=it.is_local or it.model in local) for it in (self.base, *self.rows)
        )
        for at, row in enumerate(rows):
            others = [*kept, base] if base.key and base.key != row.key else kept
            if any(row.model == other.model for other in others):
                rows[at] = row.named_apart({each.model for each in (base, *rows, *kept)})
        folders = tuple(sorted({*self.private_folders, *earlier.private_folders}))
        return replace(self, base=base, rows=(*rows, *kept), private_folders=folders)

    def has_same_base(self, other: "SavedBoard") -> bool:
        """A base that was scored again, to mend its reference, may differ by rounding."""
        first, second = self.base_result, other.base_result
        is_close = math.isclose(float(first["nll"]), float(second["nll"]), rel_tol=1e-6)
        return is_close and first["signature"] == second["signature"]
