"""One pass over the input: its documents in numbered chunks, and what is known of them so far."""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np

from ppl.core.protocols import Protocol
from ppl.core.signature import DIGEST_CHARACTERS
from ppl.errors import BadRowError, PplError, option, record_warnings, warn
from ppl.inputs.chats import Chat
from ppl.inputs.documents import Document, Origin, utf8
from ppl.inputs.groups import MOST_GROUPS, NO_GROUP, groups_of, too_many_groups
from ppl.inputs.readers import limits
from ppl.inputs.rows import Row, as_source
from ppl.inputs.shapes import read_row

# Chunks start small, for an early first result, and double to a size that sorts well into batches.
# Run folders number their work by chunk, so these sizes are part of their format.
_FIRST_CHUNK_BYTES = 1 << 14
_FIRST_CHUNK_DOCUMENTS = 64
_CHUNK_DOUBLINGS = 6


@dataclass(frozen=True)
class Grouping:
    """How one field divides the documents of a chunk. Each array has an entry for each document."""

    field: str
    # The number of its group.
    groups: np.ndarray
    # Its first byte and its index, if its group were the whole corpus.
    starts: np.ndarray
    indices: np.ndarray

    def split(self, documents: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """For each group, which of these places in the chunk are its own."""
        order = np.argsort(self.groups[documents], kind="stable")
        groups, firsts = np.unique(self.groups[documents][order], return_index=True)
        return zip(groups.tolist(), np.split(order, firsts[1:]), strict=True)


@dataclass(frozen=True)
class Chunk:
    """Neighbouring documents. Chunks depend on the text alone, not on tokenizer, batch size or processes."""

    number: int
    documents: list[Document]
    # The bytes of the corpus before this chunk, and in it.
    start: int
    size: int
    # The digest of the corpus up to this chunk's end.
    digest: str
    groupings: Sequence[Grouping] = ()
    # How the input was read: `Source.reading`.
    reading: Mapping[str, Any] | None = None

    def document(self, index: int) -> Document:
        """By its index in the input, which has gaps where bad rows were skipped."""
        return self.documents[bisect_left(self.documents, index, key=attrgetter("index"))]


class Tally:
    """What is known of some documents without a tokenizer: of a whole corpus, or of one group in it."""

    def __init__(self, number: int = 0) -> None:
        # Groups are numbered in the order in which they appear, through all fields.
        self.number = number
        self.size = self.documents = self.empty_documents = self.skipped_rows = 0
        self.kinds: set[str] = set()
        # By field and value.
        self.groups: dict[str, dict[str, Tally]] = {}
        self._scored_hash = hashlib.sha256()

    @property
    def text_digest(self) -> str:
        """The digest in a signature. It leaves out empty documents, which change no figure."""
        return self._scored_hash.hexdigest()[:DIGEST_CHARACTERS]

    def count(self, document: Document, fingerprint: bytes) -> None:
        self.documents += 1
        if size := document.size:
            self.size += size
            self.kinds.add(document.kind)
            self._scored_hash.update(fingerprint)
        else:
            self.empty_documents += 1


class Corpus(Tally):
    """Reads the input once, as chunks of documents. Its counts and digests cover what has been read so far."""

    def __init__(
        self,
        texts: Any,
        protocol: Protocol,
        chat: Callable[[int, Chat, str | None], Document],
        vocabulary: int,
        refusals: Mapping[str, str] | None = None,
        as_one_chunk: bool = False,
        starts_small: bool = True,
    ) -> None:
        """`chat` makes a document of a conversation. `refusals` has a message for each kind that is refused."""
        super().__init__()
        self._source = as_source(texts)
        self.group_by = self._source.group_by
        self.groups = {field: {} for field in self.group_by}
        if self.group_by and (self._source.join or protocol.text == "joined"):
            cause = option("join", True) if self._source.join else f"The {protocol.name} protocol"
            raise PplError(
                f"{cause} makes one document of all rows, so {option('group_by')} has nothing to divide. "
                "Score each row by itself, or each group in a run of its own."
            )
        # For the documents of the next chunk, and each field in turn: the three entries of a `Grouping`.
        self._in_groups: list[tuple[int, int, int]] = []
        self._protocol = protocol
        self._chat = chat
        self._vocabulary = vocabulary
        self._refusals = refusals or {}
        self._as_one_chunk, self._starts_small = as_one_chunk, starts_small
        self._layout_hash = hashlib.sha256()
        self._exhausted = False
        self.chunk_count = 0
        # Each may refuse a chunk, as it is about to be scored.
        self.checks: list[Callable[[Chunk], None]] = []

    @property
    def digest(self) -> str:
        """The digest in a run folder. It also covers each document's row and id, which the folder stores."""
        return hashlib.sha256(self._scored_hash.digest() + self._layout_hash.digest()).hexdigest()

    def estimated_size(self) -> float | None:
        fraction = 1.0 if self._exhausted else self._source.fraction()
        return self.size / fraction if fraction else None

    def chunks(self) -> Iterator[Chunk]:
        start = 0
        documents: list[Document] = []
        for document in self._prepared():
            documents.append(document)
            self._take(document)
            doublings = min(self.chunk_count, _CHUNK_DOUBLINGS) if self._starts_small else _CHUNK_DOUBLINGS
            if not self._as_one_chunk and (
                self.size - start >= _FIRST_CHUNK_BYTES << doublings
                or len(documents) == _FIRST_CHUNK_DOCUMENTS << doublings
            ):
                yield self._chunk(documents, start)
                start, documents = self.size, []
        self._exhausted = True
        if documents:
            yield self._chunk(documents, start)

    def read_through(self) -> None:
        for _ in self.chunks():
            pass

    def _chunk(self, documents: list[Document], start: int) -> Chunk:
        self.chunk_count += 1
        entries = np.array(self._in_groups, np.int64).reshape(len(documents), len(self.group_by), 3)
        self._in_groups = []
        groupings = [Grouping(field, *entries[:, at].T) for at, field in enumerate(self.group_by)]
        size, reading = self.size - start, self._source.reading
        chunk = Chunk(self.chunk_count - 1, documents, start, size, self.digest, groupings, reading)
        for check in self.checks:
            check(chunk)
        return chunk

    def _take(self, document: Document) -> None:
        fingerprint = document.fingerprint()
        self.count(document, fingerprint)
        self._layout_hash.update(f"{document.index} {document.size} {document.id!a} ".encode())
        if self.groups:
            self._take_into_groups(document, fingerprint)

    def _take_into_groups(self, document: Document, fingerprint: bytes) -> None:
        for (field, tallies), value in zip(self.groups.items(), document.origin.groups, strict=True):
            if value not in tallies:
                if len(tallies) == MOST_GROUPS:
                    raise too_many_groups(field)
                tallies[value] = Tally(sum(map(len, self.groups.values())))
            tally = tallies[value]
            self._in_groups.append((tally.number, tally.size, tally.documents))
            tally.count(document, fingerprint)

    def _prepared(self) -> Iterator[Document]:
        documents = self._documents()
        if self._source.join or self._protocol.text == "joined":
            documents = _joined(documents)
        if self._protocol.text == "single":
            documents = _single(documents, self._protocol.name)
        return documents

    def _documents(self) -> Iterator[Document]:
        index, omissions = 0, Counter[str]()
        for number, row in enumerate(self._source.rows()):
            try:
                documents = self._documents_of(row, number, index)
            except BadRowError as error:
                if not self._source.skip_bad_rows:
                    raise BadRowError(f"{row.where}: {error}") from None
                self.skipped_rows += 1
                documents = []
            # A bad row keeps its number, and a packed row takes one for each of its documents.
            index += len(documents) or 1
            for document in documents:
                for omission in document.omissions:
                    omissions[omission] += 1
                yield document
        for field in (field for field, tallies in self.groups.items() if tallies.keys() == {NO_GROUP}):
            omissions[f'Documents with no value in "{field}", which is all of them'] = self.documents
        record_warnings(list(self._source.warnings))
        for omission, count in omissions.items():
            warn(f"{omission}: {count:,}.")

    def _documents_of(self, row: Row, number: int, index: int) -> list[Document]:
        if isinstance(row.content, BadRowError):
            raise row.content
        checksum = None if row.place.file is None else row.checksum()
        origin = Origin(row.place, number, checksum, self.group_by and groups_of(row, self.group_by))
        if type(row.content) is str and "text" not in self._refusals:
            # The usual row, which needs no copy.
            return [Document(index, "text", utf8(row.content), id=row.id, origin=origin)]
        return [replace(document, origin=origin) for document in self._shaped(row, index)]

    def _shaped(self, row: Row, index: int) -> list[Document]:
        found = read_row(row.content, index, row.id, self._source.chats)
        if isinstance(found, Chat):
            self._refuse("chat")
            return [
                self._chat(index, found, row.id) if found.messages else Document(index, "text", id=row.id)
            ]
        self._refuse(found[0].kind)
        for document in found:
            _check_ids(document.ids, self._vocabulary)
        return found

    def _refuse(self, kind: str) -> None:
        if kind in self._refusals:
            raise PplError(self._refusals[kind])


def _check_ids(ids: np.ndarray | None, size: int) -> None:
    if ids is not None and len(ids) and not 0 <= ids.min() <= ids.max() < size:
        at = np.argmax((ids < 0) | (ids >= size))
        raise BadRowError(
            f"token id {ids[at]} at position {at} is outside the model's vocabulary (0 to {size - 1}). "
            "Use the tokenizer that belongs to this model."
        )


def _joined(documents: Iterator[Document]) -> Iterator[Document]:
    texts, ids = bytearray(), []
    count = size = 0
    for count, document in enumerate(documents, 1):
        if (size := size + document.size) > limits.TEXT_FILE_BYTES:
            raise PplError(
                f"The joined text is over the limit of {limits.TEXT_FILE_BYTES:,} bytes for one document. "
                f"Join fewer rows with {option('limit')}, or score each row by itself."
            )
        if document.ids is not None and document.mask is None:
            ids.append(document.ids)
        elif document.kind == "text":
            texts += b"\n\n" * (count > 1) + document.text
        else:
            raise PplError("Only plain texts or plain token ids can be joined, not prompts, chats or labels.")
    if ids and len(ids) < count:
        raise PplError("Texts and token ids cannot be joined into one document. Give one kind.")
    if ids:
        yield Document(0, "ids", ids=np.concatenate(ids))
    elif count:
        text = bytes(texts)
        del texts
        yield Document(0, "text", text)


def _single(documents: Iterator[Document], protocol: str) -> Iterator[Document]:
    first = list(islice((document for document in documents if document.size), 2))
    if len(first) > 1:
        raise PplError(
            f"The {protocol} protocol scores one document, and there are more. "
            f"Give one file, or use {option('join', True)}."
        )
    for document in first:
        yield replace(document, text=document.text.removesuffix(b"\n"))
