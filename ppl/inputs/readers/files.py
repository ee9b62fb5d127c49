"""One input file: what its name says of it, and its bytes."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from ppl.errors import PplError, first_line

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
_FORMAT_OF_SUFFIX = {f".{format}": format for format in FORMATS} | {
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".tab": "tsv",
    ".pq": "parquet",
}
_UNREADABLE_SUFFIXES = {
    *(".zip", ".tar", ".tgz", ".7z", ".rar"),
    *(".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf"),
    *(".arrow", ".feather", ".npy", ".pt", ".pkl"),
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
    name: str
    # Decompressed.
    stream: IO[bytes]
    # Whether the stream can jump about cheaply, as a pipe or a decompressor cannot.
    random_access: bool
    # A reader that does not go from front to back puts its own measure here.
    share_read: Callable[[], float]


@dataclass(frozen=True, slots=True)
class InputFile:
    name: str
    format: str
    # None for a pipe, which can be read only once.
    size: int | None
    open_raw: Callable[[], AbstractContextManager[IO[bytes]]]

    @property
    def compressed(self) -> bool:
        return _suffix(self.name) in _DECOMPRESSORS

    @contextmanager
    def open(self) -> Iterator[OpenFile]:
        """Whatever goes wrong with the bytes, here or in the reader, becomes a message naming the file."""
        try:
            with ExitStack() as stack:
                raw = stream = stack.enter_context(self.open_raw())
                if self.compressed:
                    stream = stack.enter_context(_DECOMPRESSORS[_suffix(self.name)](raw))
                random_access = self.size is not None and not self.compressed
                yield OpenFile(self.name, stream, random_access, lambda: self._share_read(raw))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            advice = " Check that it is whole, and compressed as its name says." if self.compressed else ""
            raise PplError(f"{self.name} cannot be read: {cause.rstrip('.')}.{advice}") from error

    def _share_read(self, raw: IO[bytes]) -> float:
        try:
            return raw.tell() / self.size if self.size else 0.0
        except ValueError:
            # Closed, so finished.
            return 1.0


def standard_input(format: str | None) -> InputFile:
    return InputFile("standard input", format or "text", None, lambda: nullcontext(sys.stdin.buffer))


def format_of(name: str) -> str:
    """By the suffix before any compression's. An unknown one, such as .raw or .md, is text."""
    suffix = _suffix(PurePosixPath(name).stem if _suffix(name) in _DECOMPRESSORS else name)
    if suffix in _UNREADABLE_SUFFIXES:
        raise PplError(
            f"{name}: {suffix} files cannot be read. Unpack it, or save it as text, JSON, CSV or Parquet."
        )
    return _FORMAT_OF_SUFFIX.get(suffix, "text")


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()
