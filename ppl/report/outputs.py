"""Where a result is written: a file that the user names, or standard output."""

import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from rich.console import Console

from ppl.core.paths import user_path
from ppl.errors import PageError, PplError, option
from ppl.inputs.rows import Source
from ppl.storage.files import replacing
from ppl.storage.manifest import named_folder
from ppl.storage.overwriting import Inputs, check_file, check_folder

Location = str | os.PathLike[str]

_START_OF_PAGE = b"<!doctype html>"
_FOOTER_OF_PAGE = b'<footer class="note">Made by fused-ppl '
_END_BYTES = 1 << 16
_MOST_LINKS = 40
# Where the result goes while a command runs. `sys.stdout` then leads to standard error.
_reserved: TextIO | None = None


def check_outputs(
    texts: Any, out: Location | None, names: Sequence[str], html: Location | None
) -> Path | None:
    """Refuse a bad `out` or `html` before a model is loaded. Returns the folder, in which the job writes `names`."""
    inputs = texts.local_files if isinstance(texts, Source) else ()
    folder = None if out is None else check_folder(out, names, inputs)
    if html is not None:
        page = PageFile(html, folder, inputs).path.resolve()
        if folder is not None and any((folder.resolve() / name).is_relative_to(page) for name in names):
            raise PplError(f'The run needs "{html}" for itself. Give {option("html")} another name.')
    return folder


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or an open descriptor, which is written to and never replaced."""
    return path.is_char_device() or path.is_fifo() or _find_descriptor(path) is not None


def _find_descriptor(path: Path) -> int | None:
    """The number behind a name such as /dev/stdout. Resolving it would give the file that the shell has opened."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


class OutputFile:
    """A file that appears whole or not at all. A bad path is refused at once, and not after the run."""

    def __init__(
        self,
        path: Location,
        what: str,
        flag: str,
        is_earlier: Callable[[Path], bool],
        inputs: Inputs,
        out: Location | None = None,
    ) -> None:
        """Check the path. It may lie in the folder `out`, which the run makes. Errors name `what` and `flag`."""
        self.path, self._what, self._flag, self._is_earlier = user_path(path), what, flag, is_earlier
        try:
            if (descriptor := _find_descriptor(self.path)) is not None:
                os.write(descriptor, b"")
            if is_stream(self.path):
                return
            with suppress(FileNotFoundError):
                self.path.open("r+b", buffering=0).close()
            check_file(self.path, is_earlier, inputs, what, flag)
            folder = self.path.resolve().parent
            if folder.exists() or out is None or not named_folder(out).resolve().is_relative_to(folder):
                tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            raise self._explain_failure(error) from error

    @contextmanager
    def open(self, is_empty: bool = False) -> Iterator[BinaryIO]:
        """Open it to write. A result that `is_empty`, such as a header alone, replaces nothing but its like."""
        try:
            with self._open_stream() if is_stream(self.path) else self._open_draft(is_empty) as file:
                yield file
        except OSError as error:
            raise self._explain_failure(error) from error

    def _open_stream(self) -> AbstractContextManager[BinaryIO]:
        descriptor = _find_descriptor(self.path)
        return self.path.open("wb") if descriptor is None else open_descriptor(descriptor)

    @contextmanager
    def _open_draft(self, is_empty: bool) -> Iterator[BinaryIO]:
        path = self.path.resolve()
        with replacing(path, path.parent) as file:
            yield file
            # A file may have come there during the run.
            check_file(self.path, self._is_earlier, (), self._what, self._flag)
            if is_empty and path.exists() and path.stat().st_size not in (0, file.tell()):
                raise PplError(
                    f'The result is empty, so "{self.path}" is left as it was. '
                    f"Check the input, or give {self._flag} another name."
                )

    def _explain_failure(self, error: Exception) -> PplError:
        return PplError(
            f'{self._what.capitalize()} cannot be written to "{self.path}": '
            f"{getattr(error, 'strerror', None) or error}. "
            f"Give {self._flag} a file in a folder that exists, has room, and that you may write to."
        )


class PageFile(OutputFile):
    """The output file that `html` names."""

    def __init__(self, path: Location, out: Location | None = None, inputs: Inputs = ()) -> None:
        super().__init__(path, "the page", option("html"), _is_page, inputs, out)

    def save(self, html: bytes, outcome: object, is_empty: bool = False) -> None:
        """Write the page. The run is done by now, so an error carries its `outcome`."""
        try:
            with self.open(is_empty) as file:
                file.write(html)
        except PplError as error:
            raise PageError(str(error), outcome) from error


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(len(_START_OF_PAGE))
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        return start == _START_OF_PAGE and _FOOTER_OF_PAGE in file.read()


@contextmanager
def reserve_standard_output() -> Iterator[None]:
    """Send all that is printed to standard error, except through `open_standard_output`.

    The process's own descriptor is never given back, since C buffers and exit handlers print later still.
    """
    global _reserved
    original = sys.stdout
    is_of_process = original is None or _get_descriptor(original) == 1
    _reserved = _divert_descriptor() if is_of_process else original
    if isinstance(_reserved, io.TextIOWrapper):
        # Its encoding may lack a character of the text, as that of a redirect on Windows does.
        _reserved.reconfigure(errors="backslashreplace")
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        _reserved = None
        if not is_of_process:
            sys.stdout = original


def _divert_descriptor() -> TextIO:
    """Point descriptor 1 at standard error, and return a stream to where it led."""
    # A standard descriptor that the shell has closed would be taken by the copy.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.dup2(1, spare, inheritable=False)
    os.dup2(2, 1)
    is_unbuffered = getattr(sys.stdout, "write_through", False)
    encoding = getattr(sys.stdout, "encoding", None)
    return open(spare, "w", 1 if is_unbuffered else -1, encoding, closefd=False)


def _get_descriptor(stream: TextIO) -> int | None:
    with suppress(OSError):
        return stream.fileno()
    return None


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would end the process, before a gate has set its status.
        raise BrokenPipeError


@contextmanager
def open_standard_output() -> Iterator[Console]:
    """A console for the result, with the stream as its `file`. It never wraps, so a signature can be copied."""
    global _reserved
    stream = _reserved or sys.stdout
    console = _Console(file=stream, soft_wrap=True)
    if stream.isatty() and "COLUMNS" not in os.environ:
        # rich measures only the standard descriptors, which may all lead elsewhere.
        with suppress(OSError):
            console.width = os.get_terminal_size(stream.fileno()).columns or console.width
    try:
        try:
            yield console
        except PplError:
            stream.flush()
            raise
        stream.flush()
    except OSError as error:
        # Or Python would try to write what is left as it exits, and fail again.
        with suppress(OSError):
            stream.close()
        _reserved = _reserved and io.StringIO()
        # A reader that stops early, such as `head`, has all that it wants.
        if not isinstance(error, BrokenPipeError):
            raise PplError(f"The result cannot be written to standard output: {error.strerror}.") from error


@contextmanager
def open_descriptor(descriptor: int) -> Iterator[BinaryIO]:
    """Open a descriptor, as for /dev/stdout. If that takes standard output, the summary goes to standard error."""
    global _reserved
    if descriptor != 1 or _reserved is None:
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        return
    stream = _reserved
    try:
        with open_standard_output():
            yield stream.buffer
    finally:
        _reserved = sys.stderr
