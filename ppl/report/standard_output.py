"""Standard output, which a command keeps for its result alone."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TextIO

from rich.console import Console

from ppl.errors import PplError

# Where the result goes while a command runs. `sys.stdout` then leads to standard error.
_reserved: TextIO | None = None


@contextmanager
def reserve_standard_output() -> Iterator[None]:
    """Send all that is printed to standard error, except through `standard_output`.

    The process's own descriptor is never given back, since C buffers and exit handlers print later still.
    """
    global _reserved
    original = sys.stdout
    is_of_process = original is None or _descriptor(original) == 1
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


def _descriptor(stream: TextIO) -> int | None:
    with suppress(OSError):
        return stream.fileno()
    return None


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would end the process, before a gate has set its status.
        raise BrokenPipeError


@contextmanager
def standard_output() -> Iterator[Console]:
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
    """For an output named /dev/stdout or the like. If it takes standard output, the summary goes to standard error."""
    global _reserved
    if descriptor != 1 or _reserved is None:
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        return
    stream = _reserved
    try:
        with standard_output():
            yield stream.buffer
    finally:
        _reserved = sys.stderr
