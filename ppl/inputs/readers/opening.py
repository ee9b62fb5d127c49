"""Tells a file's format from its name, and opens it as decompressed bytes."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

from ppl.errors import BadRowError, PplError, first_line

_FORMATS = {
    **{".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonlines": "jsonl", ".json": "json"},
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"},
}
_UNREADABLE_SUFFIXES = {
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".arrow", ".feather", ".npy", ".pt", ".pkl"),
    *(".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf"),
}


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"))


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


@dataclass
class OpenFile:
    """A file that is being read, as a format's reader gets it."""

    name: str
    format: str
    stream: io.BufferedReader
    # The size of `stream` if it can seek cheaply, which a pipe or a decompressor cannot.
    seekable_size: int | None
    # For the progress bar. A reader that jumps about in the file replaces this with its own estimate.
    bytes_read: Callable[[], float]


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that has been found and not yet opened."""

    name: str
    format: str
    # None for a pipe, which can be read only once.
    size: int | None
    open_raw: Callable[[], AbstractContextManager[Any]]

    @property
    def compressed(self) -> bool:
        return _suffix(self.name) in _DECOMPRESSORS

    @contextmanager
    def open(self) -> Iterator[OpenFile]:
        """Any failure to read the bytes, here or in the reader, becomes a message that names the file."""
        try:
            with ExitStack() as stack:
                raw = stream = stack.enter_context(self.open_raw())
                if not hasattr(raw, "peek"):
                    stream = io.BufferedReader(raw)
                    stack.callback(stream.detach)
                if self.compressed:
                    stream = stack.enter_context(_DECOMPRESSORS[_suffix(self.name)](stream))
                size = None if self.compressed else self.size
                yield OpenFile(self.name, self.format, stream, size, partial(self._position, raw))
        except BadRowError as error:
            raise PplError(f"{self.name}: {error}") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            advice = " Check that it is whole, and compressed as its name says." if self.compressed else ""
            raise PplError(f"{self.name} cannot be read: {cause.rstrip('.')}.{advice}") from error

    def _position(self, raw: IO[bytes]) -> int:
        try:
            return raw.tell()
        except ValueError:
            # The file was closed since the caller looked, so all of it has been read.
            return self.size or 0


def format_of(name: str) -> str:
    """Goes by the last suffix that names no compression. An unknown one, such as .raw or .md, is text."""
    suffix = _suffix(PurePosixPath(name).stem if _suffix(name) in _DECOMPRESSORS else name)
    if suffix in _UNREADABLE_SUFFIXES:
        raise PplError(
            f"{name}: {suffix} files cannot be read. Unpack it, or save it as text, JSON, CSV or Parquet."
        )
    return _FORMATS.get(suffix, "text")


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()
