"""Token ids that stay on disk, and the pieces in which a long stream of them is scored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppl.errors import PplError, option
from ppl.inputs.documents import Document

# A piece fills one chunk. Digests and run folders depend on this size.
PIECE_TOKENS = 1 << 18


class Extent(NamedTuple):
    """Ids that lie side by side in a file, from the byte `offset` on."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read some ids as int64. A mapping's pages would count as resident memory until it was closed."""
        try:
            ids = np.fromfile(
                self.path, self.dtype, stop - start, offset=self.offset + start * self.dtype.itemsize
            )
        except OSError as error:
            raise PplError(f"{self.path} cannot be read: {error.strerror}.") from None
        if len(ids) < stop - start:
            raise PplError(f"{self.path} became shorter while it was read. Score it once it is whole.")
        return ids.astype("<i8")


@dataclass(frozen=True, slots=True)
class TokenStream:
    """The first `length` ids of some extents, which are scored as one sequence."""

    extents: tuple[Extent, ...]
    length: int

    def read(self, start: int, stop: int) -> np.ndarray:
        parts, stop = [], min(stop, self.length)
        for extent in self.extents:
            if start < extent.length and stop > 0:
                parts.append(extent.read(max(start, 0), min(stop, extent.length)))
            start, stop = start - extent.length, stop - extent.length
        return np.concatenate(parts) if parts else np.zeros(0, "<i8")

    def pieces(self, is_flat: bool) -> Iterator["Piece"]:
        for number, start in enumerate(range(0, self.length or 1, PIECE_TOKENS)):
            ids = self.read(start, start + PIECE_TOKENS)
            yield Piece(number, "ids", ids=ids, stream=self, start=start, is_flat=is_flat)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Piece(Document):
    """The ids of a stream from `start` on. They are scored in the windows of the whole stream."""

    ids: np.ndarray
    stream: TokenStream
    start: int
    # Whether the file marks no documents, so that `limit` counts its ids.
    is_flat: bool

    @property
    def is_whole(self) -> bool:
        return len(self.ids) == self.stream.length

    def fingerprint(self) -> bytes:
        place = b"" if self.is_whole else f"from {self.start} of {self.stream.length} ".encode()
        return place + Document.fingerprint(self)

    def numbered(self, index: int, vocabulary: int) -> "Piece":
        """This piece as the corpus's document. A bad id cannot be skipped, since other pieces read it too."""
        if len(self.ids) and not 0 <= self.ids.min() <= self.ids.max() < vocabulary:
            at = int(np.argmax((self.ids < 0) | (self.ids >= vocabulary)))
            (extent,) = self.stream.extents
            byte = extent.offset + (self.start + at) * extent.dtype.itemsize
            raise PplError(
                f"{extent.path}: token id {self.ids[at]}, at byte {byte:,}, is outside the model's vocabulary "
                f"(0 to {vocabulary - 1}). Use the model whose tokenizer wrote this file. If the file has no "
                f"header, check {option('token_dtype')}."
            )
        return replace(self, index=index)


def is_continuation(document: object) -> bool:
    return isinstance(document, Piece) and document.start > 0


def take_within(content: object, limit: int) -> tuple[object, int]:
    """As much of a row's content as `limit` allows, and how much of the limit that uses up."""
    if not isinstance(content, Piece):
        return content, 1
    if not content.is_flat:
        return content, int(content.start + len(content.ids) == content.stream.length)
    stream = replace(content.stream, length=min(content.stream.length, content.start + limit))
    return replace(content, ids=content.ids[:limit], stream=stream), len(content.ids)


def join_pieces(documents: Iterable[Document]) -> Iterator[Piece]:
    """The documents of token files, end to end, as the pieces of one stream."""
    extents: list[Extent] = []
    for piece in documents:
        if not isinstance(piece, Piece):
            raise PplError("Token files cannot be joined with files of another format. Give one kind.")
        (whole,) = piece.stream.extents
        extent = whole._replace(
            offset=whole.offset + piece.start * whole.dtype.itemsize, length=len(piece.ids)
        )
        last = extents[-1] if extents else None
        if last and (last.path, last.offset + last.length * last.dtype.itemsize) == (
            extent.path,
            extent.offset,
        ):
            extents[-1] = last._replace(length=last.length + extent.length)
        else:
            extents.append(extent)
    return TokenStream(tuple(extents), sum(extent.length for extent in extents)).pieces(is_flat=True)
