"""A row, and a source, which is a stream of rows. Whatever a caller passes as `texts` becomes a source."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from glob import iglob
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any

from ppl.errors import PplError, option, recording_warnings
from ppl.inputs.chats import ChatReading
from ppl.inputs.documents import BESIDE_IDS, Place, is_sequence
from ppl.inputs.fields import Roles, nan_as_null
from ppl.inputs.shapes import Kind, is_one_row
from ppl.inputs.token_streams import Piece, take_within

_LONGEST_PATH = 4096
_LIKE_A_PATH = re.compile(r"\S*(/\S*|\.\w+)")


@dataclass(frozen=True, slots=True)
class Row:
    """One document as it was given, or the BadRowError that stands in its place."""

    content: Any
    place: Place
    id: str | None = None
    # Its value in each field of `group_by`, if it has fields.
    groups: tuple[str | None, ...] = ()
    # A reader sets this, and gives `content` the standard form of that kind. A Python object is still as it was given.
    kind: Kind | None = None
    # Which of its fields were read as what.
    fields: Roles = ()

    @property
    def where(self) -> str:
        """The row's place as a message shows it, such as "reviews.csv, line 3"."""
        return str(self.place)

    def checksum(self) -> int:
        """A CRC of the content, by which the row can be recognised later without a model or a tokenizer."""
        content = self.content
        if isinstance(content, Piece):
            return zlib.crc32(content.fingerprint())
        if isinstance(content, EncodedText):
            return zlib.crc32(content.utf8)
        return zlib.crc32((content if isinstance(content, str) else ascii(content)).encode(errors="replace"))


@dataclass(frozen=True, slots=True, repr=False)
class EncodedText:
    """A long text, kept in UTF-8. As a `str`, one emoji in it would make every character take four bytes."""

    utf8: bytes

    def encode(self) -> bytes:
        return self.utf8


@dataclass(frozen=True)
class RowsByFile:
    """The `rows` of a source whose files can be read one by one."""

    of_file: Callable[[int], Iterator[Row]]
    count: int

    def __call__(self) -> Iterator[Row]:
        for number in range(self.count):
            yield from self.of_file(number)


@dataclass(frozen=True)
class Source:
    """A stream of rows, and how to make documents of them. Each call of `rows` starts from the first."""

    rows: Callable[[], Iterator[Row]]
    # The share of the input that has been read, where its size is known.
    fraction: Callable[[], float | None] = lambda: None
    join: bool = False
    skip_bad_rows: bool = False
    chats: ChatReading = field(default_factory=ChatReading)
    group_by: tuple[str, ...] = ()
    # If the input is divided among jobs that do not communicate: this job's number, and how many there are.
    shard: tuple[int, int] | None = None
    # Whether its run is to be merged with others, and so may have nothing to score.
    is_part: bool = False
    # Whether `rows` may be called again, at little cost. A pipe or a generator is used up, and a data set is remote.
    can_repeat: bool = False
    # What it takes to read the same rows again, as JSON: the readers' options, and the limit.
    reading: Mapping[str, Any] = field(default_factory=dict)
    # The name and the size on disk of each file that it reads.
    files: tuple[tuple[str, int | None], ...] = ()
    # The local files that it reads, as paths or open descriptors, so that no output replaces one.
    local_files: tuple[Path | int, ...] = ()
    # The warnings that `rows` will not give again, in order. A result carries them too.
    warnings: dict[str, None] = field(default_factory=dict)


def as_source(texts: Any) -> Source:
    if isinstance(texts, Source):
        return texts
    documents = _list_documents(texts)
    if isinstance(documents, list | tuple) and (path := path_among(documents)):
        raise PplError(
            f"The string {path!r} names a file or a folder. To score what is in it, pass ppl.read({path!r}). "
            f"To score the name itself, pass {[{'text': path}]}."
        )
    total = len(documents) if isinstance(documents, Sized) and hasattr(documents, "__getitem__") else 0
    source = count_rows(
        lambda: (Row(_unwrap_cell(each), Place(None, n)) for n, each in enumerate(documents)), total
    )
    chats = ChatReading(from_arrow=hasattr(texts, "features"))
    return replace(source, chats=chats, can_repeat=isinstance(documents, list | tuple))


def path_among(texts: Sequence[object]) -> str | None:
    """Find the first path that exists, if all texts are paths. Among real texts, a word may name a file by chance."""
    found = None
    for text in texts:
        if not (isinstance(text, str) and len(text) < _LONGEST_PATH and re.search(r"\w", text)):
            return None
        path = os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111
        is_like_a_path = _LIKE_A_PATH.fullmatch(text) and text.isprintable()
        if os.path.exists(path) or (is_like_a_path and next(iglob(path), None)):  # noqa: PTH110, PTH207
            found = found or text
        elif not is_like_a_path:
            return None
    return found


def count_rows(rows: Callable[[], Iterable[Row]], total: int | None) -> Source:
    """A source whose progress is the number of rows taken, out of `total`."""
    taken = 0

    def counting() -> Iterator[Row]:
        nonlocal taken
        for taken, row in enumerate(rows(), 1):  # noqa: B007
            yield row

    return Source(counting, lambda: taken / total if total else None)


def _unwrap_cell(cell: Any) -> Any:
    """Turn a cell of an Arrow or pandas column, or a row from pandas' `to_dict`, into plain Python."""
    if type(cell) is dict:
        return {name: nan_as_null(value) for name, value in cell.items()}
    return cell.as_py() if hasattr(cell, "as_py") else nan_as_null(cell)


def _list_documents(texts: Any) -> Iterable[Any]:
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, os.PathLike):
        raise PplError(f"texts is a path, not text. To score that file, pass ppl.read({str(texts)!r}).")
    if isinstance(texts, Mapping) and "input_ids" in texts:
        columns = {name: texts[name] for name in ("input_ids", *BESIDE_IDS) if texts.get(name) is not None}
        if _is_flat(texts["input_ids"]) or not all(isinstance(each, Sized) for each in columns.values()):
            return [texts]
        if len({len(column) for column in columns.values()}) > 1:
            raise PplError(f"{' and '.join(columns)} must have the same number of rows.")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(texts, Mapping) and is_one_row(texts):
        return [texts]
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise PplError(
            f'texts is a whole {type(texts).__name__}. Pass one column of it, such as data["text"].'
        )
    if isinstance(texts, bytes) or not (isinstance(texts, Iterable) or hasattr(texts, "__getitem__")):
        raise PplError(f"texts must be a string or an iterable of documents, not {type(texts).__name__}.")
    return [texts] if _is_flat(texts) else texts


def _is_flat(values: Any) -> bool:
    """Whether these are one document's token ids, rather than many documents."""
    if not is_sequence(values) or not len(values):
        return False
    first = next(iter(values))
    return isinstance(first, Integral) or (hasattr(first, "detach") and first.ndim == 0)


def limit_rows(source: Source, limit: int | None) -> Source:
    """The first rows. Progress runs to the limit or to the input's end, whichever is nearer."""
    if limit is None:
        return source
    if type(limit) is not int or limit < 1:
        raise PplError(f"{option('limit')} must be a whole number of rows, 1 or more, not {limit!r}.")
    first = count_rows(lambda: _take_rows(source.rows(), limit), limit)
    return replace(
        source, rows=first.rows, fraction=lambda: max(first.fraction() or 0.0, source.fraction() or 0.0)
    )


def _take_rows(rows: Iterator[Row], limit: int) -> Iterator[Row]:
    """The first rows. In a flat stream of token ids, each id counts as a row."""
    while limit > 0 and (row := next(rows, None)):
        content, used = take_within(row.content, limit)
        yield row if content is row.content else replace(row, content=content)
        limit -= used


def check_shard(shard: Any) -> tuple[int, int] | None:
    if shard is None:
        return None
    is_pair = isinstance(shard, tuple | list) and len(shard) == 2
    if not (is_pair and all(isinstance(each, Integral) for each in shard) and 0 <= shard[0] < shard[1]):
        raise PplError(
            f"{option('shard')} takes a job's number I and the number of jobs N. I counts from 0, so it is below N."
        )
    return int(shard[0]), int(shard[1])


def refuse_shard(texts: Any) -> None:
    if isinstance(texts, Source) and texts.shard:
        raise PplError(
            f"Comparisons and references cannot be merged, so they take the whole input. Leave out {option('shard')} "
            "and use torchrun, or score each model in jobs and compare the merged runs."
        )


def hold_rows(texts: Any) -> Source:
    """A source for a reference, which every pass reads alike. Only rows that cannot be read again are kept."""
    source = as_source(texts)
    refuse_shard(source)
    if source.can_repeat:
        return source
    fresh, kept = iter(source.rows()), list[Row]()
    taken, warnings = 0, dict(source.warnings)

    def rows() -> Iterator[Row]:
        nonlocal taken
        for at in count():
            if at == len(kept):
                with recording_warnings(warnings):
                    row = next(fresh, None)
                if row is None:
                    return
                kept.append(row)
            taken = at + 1
            yield kept[at]

    def fraction() -> float | None:
        return taken / len(kept) if taken < len(kept) else source.fraction()

    return replace(source, rows=rows, fraction=fraction, warnings=warnings, can_repeat=True)
