"""The corpus: one pass over the input's documents, as the chunks of each shard."""

import hashlib
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any

import numpy as np

from ppl.core.intervals import BLOCK_BYTES
from ppl.core.protocols import Protocol
from ppl.core.signature import DIGEST_CHARACTERS
from ppl.errors import BadRowError, PplError, option, record_warnings, warn
from ppl.inputs.chats import Chat
from ppl.inputs.documents import Document, Origin, utf8
from ppl.inputs.fields import Roles
from ppl.inputs.groups import MOST_GROUPS, NO_GROUP, name_groups, too_many_groups_error
from ppl.inputs.matching import standardize_row
from ppl.inputs.readers import limits
from ppl.inputs.rows import Row, as_source
from ppl.inputs.shapes import Mode, make_documents

# Chunks start small, for an early first result, and double to a size that sorts well into batches.
# Run folders number their work by chunk, so these sizes are part of their format.
_FIRST_CHUNK_BYTES = 1 << 14
_FIRST_CHUNK_DOCUMENTS = 64
_CHUNK_DOUBLINGS = 6
# A chunk's number is its shard's times this, plus its place in that shard.
CHUNKS_PER_SHARD = 10**8
# A file of this size on disk is a shard. Smaller neighbours are gathered up to it, so that their batches are full.
SHARD_BYTES = 1 << 24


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
        """Divide these places in the chunk among the groups."""
        order = np.argsort(self.groups[documents], kind="stable")
        groups, firsts = np.unique(self.groups[documents][order], return_index=True)
        return zip(groups.tolist(), np.split(order, firsts[1:]), strict=True)


@dataclass(frozen=True)
class Shard:
    """One file, or several small ones. What is saved of it counts from its own start, whatever comes before it."""

    number: int = 0
    # Where it begins in the whole corpus.
    first_document: int = 0
    first_block: int = 0


def shards_of(sizes: Sequence[int | None]) -> list[int]:
    """The number of each shard's first file, for files of these sizes."""
    firsts, gathered = [0], 0
    for number, size in enumerate(size or 0 for size in sizes):
        if gathered and max(gathered, size) >= SHARD_BYTES:
            firsts.append(number)
            gathered = 0
        gathered += size
    return firsts


@dataclass(frozen=True)
class Chunk:
    """Neighbouring documents of one shard. Chunks depend on neither tokenizer, batch size nor processes."""

    number: int
    documents: list[Document]
    # The bytes of the corpus before this chunk, and in it. A shard's are counted from the start of its first block.
    start: int
    size: int
    # The digest of its shard up to this chunk's end.
    digest: str
    groupings: Sequence[Grouping] = ()
    # How the input was read: `Source.reading`.
    reading: Mapping[str, Any] | None = None
    shard: Shard = field(default_factory=Shard)

    def document(self, index: int) -> Document:
        """Find a document by its index in the input, which has gaps where bad rows were skipped."""
        return self.documents[bisect_left(self.documents, index, key=attrgetter("index"))]


class Tally:
    """The counts and digests of a corpus, or of one group in it. They need no tokenizer."""

    def __init__(self, number: int = -1) -> None:
        # Groups are numbered in the order in which they appear, through all fields. The whole corpus has -1.
        self.number = number
        self.size = self.documents = self.empty_documents = self.skipped_rows = 0
        self.kinds: set[str] = set()
        # By field and value.
        self.groups: dict[str, dict[str, Tally]] = {}
        self._whole_hash, self._file_hash = hashlib.sha256(), hashlib.sha256()
        # The file that is being read, and a hash of the digests of those before it, if there are any.
        self._file: str | None = None
        self._earlier_files: Any = None

    @property
    def text_digest(self) -> str:
        """The digest in a signature: of the documents, or for several files, of each file's own digest in order."""
        if self._earlier_files is None:
            return self.joined_digest
        files = self._earlier_files.copy()
        files.update(self._file_hash.digest())
        return str(files.hexdigest()[:DIGEST_CHARACTERS])

    @property
    def joined_digest(self) -> str:
        """The `text_digest` that the same documents would have in one file."""
        return self._whole_hash.hexdigest()[:DIGEST_CHARACTERS]

    def count(self, document: Document, fingerprint: bytes) -> None:
        """Count a document. Empty documents change no score, so the digests leave them out."""
        self.documents += 1
        if size := document.size:
            if document.file != self._file and self.size:
                self._earlier_files = self._earlier_files or hashlib.sha256()
                self._earlier_files.update(self._file_hash.digest())
                self._file_hash = hashlib.sha256()
            self._file = document.file
            self.size += size
            self.kinds.add(document.kind)
            self._whole_hash.update(fingerprint)
            self._file_hash.update(fingerprint)
        else:
            self.empty_documents += 1


class _ShardDigest:
    """The digest in a run folder. It also covers each document's index and id, which the folder stores."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self._scored, self._layout = shard, hashlib.sha256(), hashlib.sha256()

    def update(self, document: Document, fingerprint: bytes) -> None:
        self._scored.update(fingerprint if document.size else b"")
        self._layout.update(
            f"{document.index - self.shard.first_document} {document.size} {document.id!a} ".encode()
        )

    def hexdigest(self) -> str:
        return hashlib.sha256(self._scored.digest() + self._layout.digest()).hexdigest()


class Corpus(Tally):
    """Reads the input once, as chunks of documents. Its counts and digests cover what has been read so far."""

    def __init__(
        self,
        texts: Any,
        protocol: Protocol,
        chat: Callable[[int, Chat, str | None], Document],
        vocabulary: int,
        shards: Sequence[int] | None = None,
        refusals: Mapping[str, str] | None = None,
        as_one_chunk: bool = False,
        starts_small: bool = True,
        expand: Callable[[Row, int], list[Document]] | None = None,
    ) -> None:
        """Prepare to read `texts`. `chat` makes a document of a chat, and `refusals` has a message by refused kind.

        `shards` has the number of each shard's first file. By default it follows from the files' sizes.
        `expand` makes the documents of each row, numbered from an index, if the rows are multiple-choice items.
        """
        super().__init__()
        self._source = as_source(texts)
        self.shards = shards or shards_of([size for _, size in self._source.files])
        self.group_by = self._source.group_by
        self.groups = {name: {} for name in self.group_by}
        if self.group_by and (self._source.join or protocol.text == "joined"):
            cause = option("join", True) if self._source.join else f"The {protocol.name} protocol"
            raise PplError(
                f"{cause} makes one document of all rows, so {option('group_by')} has nothing to divide. "
                "Score each row by itself, or each group in a run of its own."
            )
        # For the documents of the next chunk, and each field in turn: the three entries of a `Grouping`.
        self._in_groups: list[tuple[int, int, int]] = []
        self._protocol = protocol
        self._chat, self._expand = chat, expand
        # Each way in which the rows' fields were read, in order.
        self.fields: dict[Roles, None] = {}
        self._vocabulary = vocabulary
        self._refusals = refusals or {}
        self._as_one_chunk, self._starts_small = as_one_chunk, starts_small
        self._digests = [_ShardDigest(Shard())]
        self._exhausted = False
        self.chunk_numbers: list[int] = []

    @property
    def digest(self) -> str:
        """The digest of its only shard, or else of all its shards' digests."""
        first, *later = (each.hexdigest() for each in self._digests)
        return hashlib.sha256("".join([first, *later]).encode()).hexdigest() if later else first

    def estimated_size(self) -> float | None:
        fraction = 1.0 if self._exhausted else self._source.fraction()
        return self.size / fraction if fraction else None

    def chunks(self, shards: Sequence[int] | None = None) -> Iterator[Chunk]:
        """Read the input as chunks. `shards` overrides the corpus's own, as for a run that was begun with others."""
        firsts = shards or self.shards
        shard_of = {name: bisect_right(firsts, at) - 1 for at, (name, _) in enumerate(self._source.files)}
        for _, documents in groupby(self._prepare_documents(), lambda each: shard_of.get(each.file or "", 0)):
            yield from self._chunk_shard(documents)
        self._exhausted = True

    def read_through(self) -> None:
        for _ in self.chunks():
            pass

    def _chunk_shard(self, documents: Iterator[Document]) -> Iterator[Chunk]:
        first_byte, first_chunk = self.size, len(self.chunk_numbers)
        for first in documents:
            if len(self.chunk_numbers) == first_chunk > 0:
                self._digests.append(
                    _ShardDigest(Shard(len(self._digests), first.index, first_byte // BLOCK_BYTES))
                )
            digest, before, place = self._digests[-1], self.size, len(self.chunk_numbers) - first_chunk
            is_small = self._starts_small and not first_chunk
            doublings = min(place, _CHUNK_DOUBLINGS) if is_small else _CHUNK_DOUBLINGS
            taken = []
            for document in chain([first], documents):
                taken.append(document)
                self._take(document, digest)
                if not self._as_one_chunk and (
                    self.size - before >= _FIRST_CHUNK_BYTES << doublings
                    or len(taken) == _FIRST_CHUNK_DOCUMENTS << doublings
                ):
                    break
            self.chunk_numbers.append(digest.shard.number * CHUNKS_PER_SHARD + place)
            start = digest.shard.first_block * BLOCK_BYTES + before - first_byte
            yield Chunk(
                self.chunk_numbers[-1],
                taken,
                start,
                self.size - before,
                digest.hexdigest(),
                self._take_groupings(len(taken)),
                self._source.reading,
                digest.shard,
            )

    def _take_groupings(self, documents: int) -> list[Grouping]:
        entries = np.array(self._in_groups, np.int64).reshape(documents, len(self.group_by), 3)
        self._in_groups = []
        return [Grouping(name, *entries[:, at].T) for at, name in enumerate(self.group_by)]

    def _take(self, document: Document, digest: _ShardDigest) -> None:
        fingerprint = document.fingerprint()
        self.count(document, fingerprint)
        digest.update(document, fingerprint)
        if self.groups:
            self._take_into_groups(document, fingerprint)

    def _take_into_groups(self, document: Document, fingerprint: bytes) -> None:
        for (name, tallies), value in zip(self.groups.items(), document.origin.groups, strict=True):
            if value not in tallies:
                if len(tallies) == MOST_GROUPS:
                    raise too_many_groups_error(name)
                tallies[value] = Tally(sum(map(len, self.groups.values())))
            tally = tallies[value]
            self._in_groups.append((tally.number, tally.size, tally.documents))
            tally.count(document, fingerprint)

    def _prepare_documents(self) -> Iterator[Document]:
        documents = self._read_documents()
        if self._source.join or self._protocol.text == "joined":
            documents = _join_documents(documents)
        if self._protocol.text == "single":
            documents = _take_only_document(documents, self._protocol.name)
        return documents

    def _read_documents(self) -> Iterator[Document]:
        index, omissions = 0, Counter[str]()
        for number, row in enumerate(self._source.rows()):
            try:
                documents = self._read_row(row, number, index)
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
        for name in (name for name, tallies in self.groups.items() if tallies.keys() == {NO_GROUP}):
            omissions[f'Documents with no value in "{name}", which is all of them'] = self.documents
        record_warnings(list(self._source.warnings))
        for omission, count in omissions.items():
            warn(f"{omission}: {count:,}.")

    def _read_row(self, row: Row, number: int, index: int) -> list[Document]:
        if isinstance(row.content, BadRowError):
            raise row.content
        checksum = None if row.place.file is None else row.checksum()
        origin = Origin(row.place, number, checksum, self.group_by and name_groups(row, self.group_by))
        row = standardize_row(row, Mode.PYTHON_ITEM if self._expand else Mode.PYTHON)
        self.fields[row.fields] = None
        if self._expand:
            return [replace(document, origin=origin) for document in self._expand(row, index)]
        if type(row.content) is str and "text" not in self._refusals:
            # The usual row, which needs no copy.
            return [Document(index, "text", utf8(row.content), id=row.id, origin=origin)]
        return [replace(document, origin=origin) for document in self._make_documents(row, index)]

    def _make_documents(self, row: Row, index: int) -> list[Document]:
        if isinstance(row.content, Document):
            found: Chat | list[Document] = [row.content]
        else:
            found = make_documents(row.kind or "text", row.content, index, row.id, self._source.chats)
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


def _join_documents(documents: Iterator[Document]) -> Iterator[Document]:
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


def _take_only_document(documents: Iterator[Document], protocol: str) -> Iterator[Document]:
    first = list(islice((document for document in documents if document.size), 2))
    if len(first) > 1:
        raise PplError(
            f"The {protocol} protocol scores one document, and there are more. "
            f"Give one file, or use {option('join', True)}."
        )
    for document in first:
        yield replace(document, text=document.text.removesuffix(b"\n"))
