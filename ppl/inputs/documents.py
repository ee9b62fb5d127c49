"""A document, its place in the input, and how a row of token ids becomes documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from ppl.core.intervals import BYTES_PER_ID, FILE_SHIFT
from ppl.errors import BadRowError
from ppl.results.choices import ItemScore

IGNORED_LABEL = -100
_MASKS = ("completion_mask", "assistant_masks")
# The fields that may come with `input_ids`.
BESIDE_IDS = ("labels", "attention_mask", *_MASKS, "position_ids", "seq_lengths")
Span = tuple[int, int]


class Place(NamedTuple):
    """A row's place in the input. As a string, it is what a message shows."""

    # A file or a data set. A Python object has none.
    file: str | None = None
    # From 1 in a file. It counts rows where there are no lines, and Python's objects from 0.
    line: int | None = None
    counts: Literal["line", "row"] = "line"
    # The items of a JSON array may share a line.
    item: int | None = None
    # How many lines a table's row takes.
    height: int = 1

    def __str__(self) -> str:
        if self.file is None:
            return f"Document {self.line}"
        line = "" if self.line is None else f", {self.counts} {self.line}"
        return self.file + line + ("" if self.item is None else f", item {self.item}")


class Origin(NamedTuple):
    """The row that a document was made of."""

    place: Place = Place()
    # The row's number in the whole input, from 0.
    row: int = 0
    # Of what was read from the row, if that was in a file or a data set.
    checksum: int | None = None
    # Its group under each field of `group_by`.
    groups: tuple[str, ...] = ()


_NOWHERE = Origin()


class WordRow(NamedTuple):
    """A table's row that holds one word of a text: its cells by column, and the word's characters in that text."""

    cells: Mapping[str, Any]
    start: int
    end: int


@dataclass(frozen=True, slots=True, eq=False)
class Document:
    """Text in UTF-8, or token ids, and which part of it to score."""

    index: int
    kind: Literal["text", "completion", "chat", "ids"]
    text: bytes = b""
    # Completions and chats score the tokens that end within these ranges of bytes.
    spans: tuple[Span, ...] = ()
    # The bytes at which a chat's messages spell out a special token. Those are read as text.
    literals: tuple[int, ...] = ()
    ids: np.ndarray | None = None
    mask: np.ndarray | None = None
    id: str | None = None
    # A line for each part of the row that is not scored as it was saved. The corpus counts them and warns.
    omissions: tuple[str, ...] = ()
    origin: Origin = _NOWHERE
    # Whether the tokenizer's EOS is put after a completion, and scored.
    ends_with_eos: bool = False
    # The multiple-choice item of which it is a choice, as yet without scores.
    item: ItemScore | None = None
    # The rows that it was joined from.
    word_rows: tuple[WordRow, ...] = ()

    @property
    def file(self) -> str | None:
        return self.origin.place.file

    @property
    def line(self) -> int | None:
        """Where its row begins, from 1. In Parquet and in a data set, the row's number."""
        return None if self.file is None else self.origin.place.line

    @property
    def size(self) -> int:
        return len(self.text) if self.ids is None else BYTES_PER_ID * len(self.ids)

    @property
    def name(self) -> str:
        # Such an index is one of several processes, and only keeps the order.
        return str(self.origin.place) if self.index >> FILE_SHIFT else document_name(self.index, self.id)

    def fingerprint(self) -> bytes:
        """Bytes that are equal for two documents exactly when the same text or ids are scored in both."""
        arrays = [array.tobytes() for array in (self.ids, self.mask) if array is not None]
        header = f"{self.kind} {self.size} {len(arrays)} {self.spans} {self.literals}{' eos' * self.ends_with_eos}\n"
        return b"".join([header.encode(), self.text, *arrays])


def document_name(index: int, id: str | None) -> str:
    return f"document {index}" if id is None else f"document {index} ({id})"


def utf8(text: object) -> bytes:
    if text is None:
        return b""
    if not hasattr(text, "encode"):
        raise BadRowError(f"expected text, not {type(text).__name__}.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise BadRowError(
            f"character {error.start} is a lone surrogate (U+{ord(error.object[error.start]):04X}), which is not text."
        ) from None


def make_ids_documents(index: int, fields: Mapping[str, Any], id: str | None) -> list[Document]:
    """Make a document of a row, or of each part packed in it. A token is scored if all masks and its label agree."""
    ids = _read_integers(fields["input_ids"], "input_ids")
    columns = {
        name: _read_integers(fields[name], name, None if name == "seq_lengths" else len(ids))
        for name in BESIDE_IDS
        if fields.get(name) is not None
    }
    lengths = columns.pop("seq_lengths", None)
    kept = columns.get("attention_mask", np.ones(len(ids))) != 0
    ids, columns = ids[kept], {name: column[kept] for name, column in columns.items()}
    labels = columns.get("labels", ids)
    mask = labels != IGNORED_LABEL if "labels" in columns else np.ones(len(ids), bool)
    if (labels != ids)[mask].any():
        raise BadRowError(
            f"its labels differ from its input_ids. Labels are not shifted: each is its token or {IGNORED_LABEL}."
        )
    for name in columns.keys() & _MASKS:
        if not np.isin(columns[name], (0, 1)).all():
            raise BadRowError(f"{name} must hold only 0 and 1.")
        mask &= columns[name] == 1
    # A packed row's attention mask may number its documents, as in 1, 1, 1, 2, 2, 3.
    numbered = (np.flatnonzero(np.diff(columns.get("attention_mask", ()))) + 1).tolist()
    edges = [
        0,
        *sorted({*numbered, *_find_packed_starts(lengths, columns.get("position_ids"), kept)}),
        len(ids),
    ]
    return [
        Document(number, "ids", ids=ids[a:b], mask=None if mask[a:b].all() else mask[a:b], id=id)
        for number, (a, b) in enumerate(pairwise(edges), index)
    ]


def _find_packed_starts(
    lengths: np.ndarray | None, positions: np.ndarray | None, kept: np.ndarray
) -> list[int]:
    """Where the second and later documents begin, among the tokens that are not padding."""
    if lengths is None:
        return [] if positions is None else (np.flatnonzero(np.diff(positions) <= 0) + 1).tolist()
    if (lengths < 0).any() or lengths.sum() not in (kept.sum(), len(kept)):
        raise BadRowError(f"its seq_lengths add up to {lengths.sum()}, and it has {kept.sum()} tokens.")
    ends = lengths.cumsum()
    if lengths.sum() == len(kept):
        ends = np.concatenate([[0], kept.cumsum()])[ends]
    return [end for end in np.unique(ends).tolist() if 0 < end < kept.sum()]


def _read_integers(values: Any, name: str, length: int | None = None) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise BadRowError(f"{name} must be a flat sequence of whole numbers.") from None
    if array.ndim == 2 and len(array) == 1:
        # As a tokenizer returns one text with return_tensors.
        array = array[0]
    kinds = "iubf" if "mask" in name else "iu"
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise BadRowError(f"{name} must be a flat sequence of whole numbers.")
    if length is not None and len(array) != length:
        raise BadRowError(f"{name} has {len(array)} entries and input_ids has {length}; they must match.")
    return array.astype("<i8")


def is_sequence(value: object) -> bool:
    if isinstance(value, str | bytes | bytearray):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest start that two sequences have in common."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
