"""A reference's hidden states: a folder for each unit, and a file for each batch, in which windows are looked up."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from ppl.errors import PplError, option
from ppl.model.stored import Model, StoredModel
from ppl.scoring.figures import run_starts
from ppl.scoring.window_table import WindowTable
from ppl.storage import files
from ppl.storage.manifest import Manifest


class UnusableReferenceError(PplError):
    """The reference is at fault, so no other model would fare better against it."""


def damaged(path: Path, folder: Path) -> UnusableReferenceError:
    return UnusableReferenceError(
        f'The reference in "{folder}" is damaged: "{path}" is not as it was saved. Restore it, or delete '
        f'"{folder / files.RESULT}" and run the command that saved the reference again.'
    )


@dataclass(frozen=True, slots=True)
class _Place:
    """The rows of a file that hold one window's scored tokens, in the text's order."""

    file: Path
    start: int
    stop: int


class UnitStates:
    """What a run folder holds of one unit. A file counts only if it matches its checksum and these token ids."""

    def __init__(self, folder: Path, unit: int, table: WindowTable) -> None:
        self._folder, self._own = folder, folder / files.REFERENCE / f"{unit:08}"
        self._mark, self._digest = Manifest.read(folder).mark, _digest(table)
        self._has_other_tokens = False
        self._places: dict[int, _Place] = {}
        found = sorted(self._own.glob(f"{self._mark}-*.safetensors"))
        self._unsound = [file for file in found if not self._index(file)]

    @property
    def windows(self) -> np.ndarray:
        return np.fromiter(self._places, np.int64)

    def check_whole(self, table: WindowTable) -> None:
        if len(self._places) == len(table):
            return
        if self._has_other_tokens:
            raise UnusableReferenceError(
                f'The reference in "{self._folder}" has other token ids or windows for this text, as another '
                f"version of the tokenizer's library can give. Save it again, into another {option('out')} folder."
            )
        raise damaged(next(iter(self._unsound), self._own), self._folder)

    def read(self, windows: np.ndarray) -> Tensor:
        """(tokens, D), given each scored token's window."""
        rows = []
        for window in windows[run_starts(windows)].tolist():
            place = self._places[window]
            with files.reading(place.file), safe_open(place.file, "pt") as file:
                rows.append(file.get_slice("hidden")[place.start : place.stop])
        return torch.cat(rows)

    def write(self, windows: np.ndarray, rows: Tensor) -> None:
        """A run that was killed may have saved a window's states, though not its figures."""
        while self._unsound:
            self._unsound.pop().unlink(missing_ok=True)
        is_new = np.array([window not in self._places for window in windows.tolist()])
        if not is_new.any():
            return
        windows, rows = windows[is_new], rows.cpu()[is_new]
        starts = run_starts(windows)
        index = {"window": windows[starts], "stop": np.append(starts[1:], len(windows))}
        tensors = {"hidden": rows} | {name: torch.from_numpy(column).int() for name, column in index.items()}
        content = safetensors.torch.save(tensors, {"tokens": self._digest})
        name = f"{self._mark}-{hashlib.sha256(content).hexdigest()}.safetensors"
        with files.atomic(self._own / name, self._folder / files.PARTS) as file:
            file.write(content)

    def _index(self, path: Path) -> bool:
        if path.stem != f"{self._mark}-{files.checksum(path)}":
            return False
        with files.reading(path), safe_open(path, "np") as file:
            if file.metadata()["tokens"] != self._digest:
                self._has_other_tokens = True
                return False
            windows, stops = (file.get_tensor(name).tolist() for name in ("window", "stop"))
        for window, start, stop in zip(windows, [0, *stops], stops, strict=False):
            self._places.setdefault(window, _Place(path, start, stop))
        return True


class TrackStates:
    """The states of one unit that a track reads from references, and those that it saves as one."""

    def __init__(self, models: Sequence[Model], unit: int, table: WindowTable, saved_in: Path | None) -> None:
        self.saved = None if saved_in is None else UnitStates(saved_in, unit, table)
        self._stored = [
            (number, model, UnitStates(model.folder, unit, table))
            for number, model in enumerate(models)
            if isinstance(model, StoredModel)
        ]
        for _, _, states in self._stored:
            states.check_whole(table)

    def __call__(self, windows: np.ndarray, computed: list[Tensor]) -> list[Tensor]:
        """Every model's rows for a batch's scored tokens, given those of the models that ran."""
        if self.saved is not None:
            self.saved.write(windows, computed[0])
        rows = list(computed)
        for number, model, states in self._stored:
            stored = states.read(windows).to(model.device)
            # A head that was multiplied out is in float32, whatever the model's dtype.
            rows.insert(number, stored.float() if model.path.head.weight.dtype is torch.float32 else stored)
        return rows


def _digest(table: WindowTable) -> str:
    """Of all that decides what the model reads in each window, and which tokens it scores."""
    digest = hashlib.sha256()
    for array in (table.ids, table.start, table.first_target, table.stop, table.prefix):
        digest.update(np.ascontiguousarray(array, np.int64).data)
    digest.update(b"" if table.mask is None else table.mask.tobytes())
    return digest.hexdigest()
