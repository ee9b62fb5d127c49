"""Where results go: standard output, and the files that a user names."""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from rich.console import Console

from ppl.errors import PageError, PplError, option
from ppl.storage.files import replacing

_START_OF_PAGE = b"<!doctype html>"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would end the process, before a gate has set its status.
        raise BrokenPipeError


@contextmanager
def standard_output() -> Iterator[Console]:
    """Its console never wraps a line, so that a signature can be copied and searched for."""
    try:
        yield _Console(soft_wrap=True)
        sys.stdout.flush()
    except OSError as error:
        # Or Python would try to write what is left as it exits, and fail again.
        sys.stdout = io.StringIO()
        # A reader that stops early, such as `head`, has all that it wants.
        if not isinstance(error, BrokenPipeError):
            raise PplError(f"The result cannot be written to standard output: {error.strerror}.") from error


class OutputFile:
    """A file that appears whole or not at all. A bad path is refused at once, and not after the run."""

    def __init__(
        self, path: str | PathLike[str], what: str, flag: str, out: str | PathLike[str] | None = None
    ) -> None:
        """Messages name `what` it holds, and its `flag`. It may lie in the folder `out`, which the run makes."""
        self.path, self._what, self._flag = Path(path), what, flag
        try:
            with suppress(FileNotFoundError):
                self.path.open("r+b", buffering=0).close()
            folder = self.path.resolve().parent
            is_made_later = (
                not folder.exists() and out is not None and Path(out).resolve().is_relative_to(folder)
            )
            if not (is_made_later or self._is_special):
                tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            raise self._unwritable(error) from error

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        path = self.path.resolve()
        try:
            with self.path.open("wb") if self._is_special else replacing(path, path.parent) as file:
                yield file
        except OSError as error:
            raise self._unwritable(error) from error

    @property
    def _is_special(self) -> bool:
        """A device or a pipe, such as /dev/stdout, cannot be replaced."""
        return self.path.exists() and not self.path.is_file()

    def _unwritable(self, error: Exception) -> PplError:
        return PplError(
            f'{self._what} cannot be written to "{self.path}": {getattr(error, "strerror", None) or error}. '
            f"Give {self._flag} a file in a folder that exists, has room, and that you may write to."
        )


class PageFile(OutputFile):
    """The file of `html`."""

    def __init__(self, path: str | PathLike[str], out: str | PathLike[str] | None = None) -> None:
        super().__init__(path, "The page", option("html"), out)
        # As in `--html shards/*`, where the first shard is taken for the page's name.
        if self.path.is_file() and self.path.suffix.lower() not in (".html", ".htm"):
            with self.path.open("rb") as file:
                start = file.read(len(_START_OF_PAGE))
            if start not in (b"", _START_OF_PAGE):
                raise PplError(
                    f'"{path}" holds something else, and the page would overwrite it. '
                    f"Give {option('html')} a name such as report.html."
                )

    def save(self, html: bytes, outcome: object) -> None:
        """The run is done by now, so an error carries its `outcome`."""
        try:
            with self.opened() as file:
                file.write(html)
        except PplError as error:
            raise PageError(str(error), outcome) from error
