"""A document, and the Python objects that stand for one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ppl.core.intervals import BYTES_PER_ID
from ppl.errors import BadRowError

IGNORED_LABEL = -100
Span = tuple[int, int]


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

    @property
    def size(self) -> int:
        return len(self.text) if self.ids is None else BYTES_PER_ID * len(self.ids)

    @property
    def name(self) -> str:
        return document_name(self.index, self.id)

    def fingerprint(self) -> bytes:
        """Bytes that are equal for two documents exactly when the same text or ids are scored in both."""
        arrays = [array.tobytes() for array in (self.ids, self.mask) if array is not None]
        header = f"{self.kind} {self.size} {len(arrays)} {self.spans} {self.literals}\n"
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


def completion_document(index: int, prompt: object, completion: object, id: str | None) -> Document:
    before = utf8(prompt)
    text = before + utf8(completion)
    return Document(index, "completion", text, spans=((len(before), len(text)),), id=id)


def ids_document(index: int, fields: Mapping[str, Any], id: str | None) -> Document:
    """From `input_ids`, and perhaps unshifted `labels` and an `attention_mask`."""
    ids = _integers(fields["input_ids"], "input_ids")
    labels, attention = (
        None if fields.get(name) is None else _integers(fields[name], name, len(ids))
        for name in ("labels", "attention_mask")
    )
    kept = slice(None) if attention is None else attention != 0
    ids = ids[kept]
    if labels is None:
        return Document(index, "ids", ids=ids, id=id)
    mask = labels[kept] != IGNORED_LABEL
    if (labels[kept] != ids)[mask].any():
        raise BadRowError(
            f"its labels differ from its input_ids. Labels are not shifted: each is its token or {IGNORED_LABEL}."
        )
    return Document(index, "ids", ids=ids, mask=None if mask.all() else mask, id=id)


def _integers(values: Any, name: str, length: int | None = None) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise BadRowError(f"{name} must be a flat sequence of whole numbers.") from None
    if array.ndim == 2 and len(array) == 1:
        # As a tokenizer returns one text with return_tensors.
        array = array[0]
    kinds = "iubf" if name == "attention_mask" else "iu"
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise BadRowError(f"{name} must be a flat sequence of whole numbers.")
    if length is not None and len(array) != length:
        raise BadRowError(f"{name} has {len(array)} entries and input_ids has {length}; they must match.")
    return array.astype("<i8")


def is_sequence(value: object) -> bool:
    if isinstance(value, str | bytes | bytearray):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest start that two sequences have in common."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
