"""A set of files that appear together once all are whole, and replace nothing."""

import hashlib
import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ppl.errors import PplError, option
from ppl.storage.files import temporary, writing_in


class NewFiles:
    """Holds the drafts of files that are to appear in `folder`. Names are relative to it."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self._scratch = folder, scratch
        self.drafts: dict[Path, Path] = {}

    @contextmanager
    def create(self, name: Path) -> Iterator[IO[bytes]]:
        draft = self.drafts[name] = self._scratch / name
        with writing_in(self.folder):
            draft.parent.mkdir(parents=True, exist_ok=True)
            raw = _Draft(draft, self.folder)
        with io.BufferedWriter(raw) as file:
            yield file
            file.flush()
            with writing_in(self.folder):
                os.fsync(file.fileno())


class _Draft(io.FileIO):
    """One file's draft. It reports its own errors, so that a full disk and a damaged input are told apart."""

    def __init__(self, path: Path, folder: Path) -> None:
        super().__init__(path, "x")
        self._folder = folder

    def write(self, data: Any) -> int:
        with writing_in(self._folder):
            return super().write(data)


@contextmanager
def new_files(folder: Path, names: Sequence[Path]) -> Iterator[NewFiles]:
    """Write these files together. Taken names are refused at once, and a failure leaves the folder as it was."""
    # Writers of the same names meet in one scratch folder, where each also clears what a killed one has left.
    digest = hashlib.sha256(b"\0".join(sorted(map(os.fsencode, names)))).hexdigest()
    scratch = folder / f".draft-{digest[:16]}"
    with ExitStack() as undo:
        with writing_in(folder):
            _make_folder(folder, undo)
        with _locked(scratch), temporary(scratch / "files"):
            for name in names:
                if os.path.lexists(folder / name):
                    raise _taken(folder / name)
            shutil.rmtree(scratch / "files", ignore_errors=True)
            files = NewFiles(folder, scratch / "files")
            yield files
            with writing_in(folder):
                for name, draft in files.drafts.items():
                    _publish(draft, folder / name, undo)
        undo.pop_all()


@contextmanager
def _locked(scratch: Path) -> Iterator[None]:
    lock, is_ours = FileLock(scratch / "lock"), True
    try:
        with writing_in(scratch.parent):
            scratch.mkdir(exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                is_ours = False
                raise PplError(
                    f'Another command is writing the same files in "{scratch.parent}". Give {option("out")} a new '
                    f'folder. If that command was killed on a file system without locks, delete "{scratch}".'
                ) from None
        yield
    finally:
        if is_ours:
            # The lock's own file goes after the lock, as Windows needs.
            lock.release()
            with suppress(OSError):
                (scratch / "lock").unlink(missing_ok=True)
                scratch.rmdir()


def _publish(draft: Path, target: Path, undo: ExitStack) -> None:
    _make_folder(target.parent, undo)
    try:
        # A rename would replace a file that has appeared since the start, so the name is claimed first.
        target.touch(exist_ok=False)
    except FileExistsError:
        raise _taken(target) from None
    undo.callback(target.unlink, missing_ok=True)
    draft.replace(target)


def _make_folder(folder: Path, undo: ExitStack) -> None:
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, each)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _taken(path: Path) -> PplError:
    return PplError(f'"{path}" exists already. Delete it, or give {option("out")} a new folder.')
