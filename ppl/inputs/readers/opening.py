"""Tells a file's format from its name, and opens it as decompressed bytes."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ppl.errors import BadRowError, PplError, first_line

FORMATS = {
    **{".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonlines": "jsonl", ".json": "json"},
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"},
    **{".bin": "tokens", ".npy": "tokens"},
}
PARQUET_START = b"PAR1\x15"
START_BYTES = 4096
_UNREADABLE_SUFFIXES = {
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".feather", ".npz", ".pt", ".pkl"),
    *(".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf"),
}


def _open_zstd(stream: IO[bytes], mode: Any = "rb") -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # By default, zstd refuses the large windows that `zstd --long` writes.
    options: Any = {zstd.DecompressionParameter.window_log_max: 31} if mode == "rb" else None
    return zstd.open(stream, mode, options=options)


# For each kind of compression: its suffixes, its first bytes, and what opens it.
_COMPRESSIONS: list[tuple[tuple[str, ...], bytes, Callable[..., Any]]] = [
    ((".gz", ".gzip"), b"\x1f\x8b", partial(gzip.open, compresslevel=6)),
    ((".zst", ".zstd"), b"\x28\xb5\x2f\xfd", _open_zstd),
    ((".bz2",), b"BZh91AY&SY", bz2.open),
    ((".xz",), b"\xfd7zXZ", lzma.open),
]
_DECOMPRESSORS = {suffix: opener for suffixes, _, opener in _COMPRESSIONS for suffix in suffixes}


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
    # If the file is compressed, what opens a stream in the same way, given a mode.
    compression: Callable[..., Any] | None = None
    local: Path | int | None = None

    def start(self) -> bytes:
        """The first bytes of a file of text, which stay to be read."""
        return b"" if self.format in ("parquet", "tokens") else self.stream.peek(START_BYTES)[:START_BYTES]


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that has been found and not yet opened."""

    name: str
    format: str
    # None for a pipe, which can be read only once.
    size: int | None
    open_raw: Callable[[], AbstractContextManager[Any]]
    seekable: bool = True
    # Its path or its descriptor, if it is on this machine.
    local: Path | int | None = None

    @property
    def compressed(self) -> bool:
        return _get_suffix(self.name) in _DECOMPRESSORS

    @contextmanager
    def open(self) -> Iterator[OpenFile]:
        """Open the file. Any failure to read its bytes, here or in the reader, becomes a message that names it."""
        try:
            with ExitStack() as stack:
                raw = stream = stack.enter_context(self.open_raw())
                if not hasattr(raw, "peek"):
                    stream = io.BufferedReader(raw)
                    stack.callback(stream.detach)
                if decompressor := self._pick_decompressor(stream.peek(100)):
                    stream = stack.enter_context(decompressor(stream))
                size = self.size if self.seekable and not decompressor else None
                yield OpenFile(
                    self.name,
                    self.format,
                    stream,
                    size,
                    partial(self._get_position, raw),
                    decompressor,
                    self.local,
                )
        except BadRowError as error:
            raise PplError(f"{self.name}: {error}") from None
        except (PplError, Warning):
            raise
        # Each decompressor and each remote file system has errors of its own.
        except Exception as error:
            advice = " Check that it is whole, and compressed as its name says." if self.compressed else ""
            raise unreadable_error(self.name, error, advice) from None

    def _pick_decompressor(self, start: bytes) -> Callable[..., Any] | None:
        if start.startswith(b"version https://git-lfs.github.com/spec/"):
            raise BadRowError("this is a Git LFS pointer, not the data. Fetch the file with: git lfs pull")
        if start.startswith(PARQUET_START):
            # In "x.parquet.gzip", the suffix may name the compression inside the Parquet file.
            return None
        if self.format == "tokens" and not self.compressed:
            # An id may have the bytes with which gzip begins.
            return None
        found = (opener for _, first, opener in _COMPRESSIONS if start.startswith(first))
        return next(found, _DECOMPRESSORS.get(_get_suffix(self.name)))

    def _get_position(self, raw: IO[bytes]) -> int:
        try:
            return raw.tell()
        except ValueError:
            # The file was closed since the caller looked, so all of it has been read.
            return self.size or 0


def unreadable_error(name: str, error: Exception, advice: str = "") -> PplError:
    """The error for a failed read. Raise it `from None`, since `error` may quote a URL with its secrets."""
    if isinstance(error, MemoryError):
        return PplError(f"{name}: there is not enough memory to read it. Split it into smaller documents.")
    cause = strip_secrets(getattr(error, "strerror", None) or first_line(error))
    return PplError(f"{name} cannot be read: {cause.rstrip('.')}.{advice}")


def strip_secrets(text: str) -> str:
    """Removes the login and the query from a URL, or from a message that quotes one."""
    text = re.sub(r"(:/+)[^/:]*:(?!\d+/).*@", r"\1", text)
    text = re.sub(r"(?i)(https?:/+)([^/]*@)?([^?#\n]*)([?#]\S*)?", r"\1\3", text)
    # In other protocols, a "?" with no key and value after it is a wildcard.
    return re.sub(r"\?[\w.%-]+=\S*", "", text)


def find_format(name: str) -> str:
    """Find a format by the last suffix that names no compression. An unknown one, such as .raw, is text."""
    is_inner = _get_suffix(name) in _DECOMPRESSORS or name.lower().endswith(".parquet.snappy")
    suffix = _get_suffix(PurePosixPath(name).stem if is_inner else name)
    if suffix == ".arrow":
        raise PplError(
            f"{name}: .arrow files cannot be read. If save_to_disk wrote this one, give its folder as the only input. "
            "To filter it, save it as Parquet."
        )
    if suffix in _UNREADABLE_SUFFIXES:
        raise PplError(
            f"{name}: {suffix} files cannot be read. Unpack it, or save it as text, JSON, CSV or Parquet."
        )
    return FORMATS.get(suffix, "text")


def is_named_like_a_file(folder: Path) -> bool:
    """Whether a folder that is yet to be made has a name such as scores.jsonl."""
    name = folder.stem if _get_suffix(folder.name) in _DECOMPRESSORS else folder.name
    return _get_suffix(name) in {*FORMATS, ".txt", ".html"} and not folder.is_dir()


def _get_suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()
