"""A reference's hidden states: a folder for each chunk, and a file for each batch, in which windows are looked up."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from fused_logprobs import Head
from ppl.errors import PplError, option
from ppl.model.batches import Batch
from ppl.model.engine import Engine, ModelInfo
from ppl.model.heads import FusedHead
from ppl.model.placement import start_copy_to_host, to_device
from ppl.scoring.token_table import run_starts
from ppl.storage import files
from ppl.storage.manifest import Manifest
from ppl.storage.tensor_files import tensor_draft

# One thread copies, hashes and syncs about half a gigabyte a second, and a small model on a GPU makes twice that.
_WRITING_THREADS = 4
_MOST_WAITING_BYTES = 1 << 29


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


class ChunkStates:
    """What a run folder holds of one chunk. A file counts only if it matches its checksum and these token ids."""

    def __init__(self, folder: Path, mark: str, chunk: int, digest: str) -> None:
        self._folder, self._own = folder, folder / files.REFERENCE / f"{chunk:08}"
        self._mark, self._digest = mark, digest
        self._has_other_tokens = False
        self._places: dict[int, _Place] = {}
        found = sorted(self._own.glob(f"{self._mark}-*.safetensors"))
        self._unsound = [file for file in found if not self._index(file)]

    @property
    def windows(self) -> np.ndarray:
        return np.fromiter(self._places, np.int64)

    def check_whole(self, windows: int) -> None:
        if len(self._places) == windows:
            return
        if self._has_other_tokens:
            raise UnusableReferenceError(
                f'The reference in "{self._folder}" has other token ids or windows for this text, as another '
                f"version of the tokenizer's library can give. Save it again, into another {option('out')} folder."
            )
        raise damaged(next(iter(self._unsound), self._own), self._folder)

    def read(self, windows: np.ndarray) -> Tensor:
        """The (tokens, D) hidden states, given each scored token's window."""
        rows = []
        for window in windows[run_starts(windows)].tolist():
            place = self._places[window]
            with files.reading(place.file), safe_open(place.file, "pt") as file:
                rows.append(file.get_slice("hidden")[place.start : place.stop])
        return torch.cat(rows)

    def write(self, windows: np.ndarray, rows: Tensor, writer: "StatesWriter") -> None:
        """Save a batch's states. A run that was killed may have saved a window's states, though not its scores."""
        while self._unsound:
            self._unsound.pop().unlink(missing_ok=True)
        is_new = ~np.isin(windows, self.windows)
        if is_new.any():
            writer.submit(partial(self._save, windows, start_copy_to_host(rows), is_new), rows.nbytes)

    def _save(self, windows: np.ndarray, copied: Callable[[], Tensor], is_new: np.ndarray) -> None:
        windows, rows = windows[is_new], copied() if is_new.all() else copied()[is_new]
        starts = run_starts(windows)
        index = {"window": windows[starts], "stop": np.append(starts[1:], len(windows))}
        tensors = {"hidden": rows} | {name: torch.from_numpy(column).int() for name, column in index.items()}
        with tensor_draft(tensors, self._own, self._folder / files.PARTS, {"tokens": self._digest}) as draft:
            draft.replace(self._own / f"{self._mark}-{files.checksum(draft)}.safetensors")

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


class StatesWriter:
    """Saves a reference's hidden states on other threads, so that the device does not wait for the disk."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WRITING_THREADS, thread_name_prefix="ppl-save")
        self._waiting: deque[tuple[Future[None], int]] = deque()

    def __enter__(self) -> "StatesWriter":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        """Wait for the writes, so that what has been scored is saved after Ctrl-C too."""
        self._pool.shutdown()
        if error is None:
            self.wait()

    def wait(self) -> None:
        while self._waiting:
            self._waiting.popleft()[0].result()

    def submit(self, save: Callable[[], None], size: int) -> None:
        """Queue a write, and raise the error of any earlier one. This waits only if the disk is far behind."""
        waiting = self._waiting
        while waiting and (waiting[0][0].done() or sum(size for _, size in waiting) > _MOST_WAITING_BYTES):
            waiting.popleft()[0].result()
        waiting.append((self._pool.submit(copy_context().run, save), size))


class ReferenceEngine(Engine):
    """The engine of a saved reference. It has its model's head, and reads the hidden states from disk."""

    needs_whole_chunks = True

    def __init__(self, folder: Path, manifest: Manifest, info: ModelInfo, head: Head, backend: str) -> None:
        self._folder, self._manifest, self.info = folder, manifest, info
        self.head, self.device = FusedHead.of(head, backend), head.weight.device
        self.backend, self.states_dtype = self.head.backend, head.weight.dtype
        self._chunks: dict[int, ChunkStates] = {}

    def prepare_chunk(self, number: int, digest: Callable[[], str], windows: int) -> None:
        self._chunks[number] = ChunkStates(self._folder, self._manifest.mark, number, digest())
        self._chunks[number].check_whole(windows)

    def hidden_states(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        for batch in batches:
            for earlier in [number for number in list(self._chunks) if number < batch.chunk]:
                del self._chunks[earlier]
            if not len(batch.windows):
                yield torch.empty(0)
                continue
            states = to_device(self._chunks[batch.chunk].read(batch.windows), self.device)
            # A head that was multiplied out is in float32, whatever the model's dtype.
            yield states.float() if self.states_dtype is torch.float32 else states

    def fingerprint(self) -> dict[str, Any]:
        return dict(self._manifest.runs[0]["models"][0])

    def limits(self) -> None:
        return None

    def check_length(self, length: int, subject: str, setting: str) -> None:
        """Accept any length, since the reference's model has read these windows already."""
