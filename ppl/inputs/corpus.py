"""The corpus: one pass over the input's documents, as the chunks of each shard."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np

from ppl.core.intervals import FILE_SHIFT
from ppl.core.paths import relative_names
from ppl.core.protocols import Protocol
from ppl.core.signature import DIGEST_CHARACTERS
from ppl.errors import BadRowError, PplError, option, record_warnings
from ppl.inputs.chats import Chat
from ppl.inputs.chunks import CHUNKS_PER_SHARD, Chunk, Grouping, Shard
from ppl.inputs.documents import Document, Origin, utf8
from ppl.inputs.groups import MOST_GROUPS, name_groups, too_many_groups_error
from ppl.inputs.ledger import WHOLE, Group, Ledger, Tally
from ppl.inputs.matching import standardize_row
from ppl.inputs.readers import limits
from ppl.inputs.rows import Row, RowsByFile, as_source
from ppl.inputs.shapes import Mode, make_documents
from ppl.inputs.shards import Team, assign_shards, shards_of
from ppl.inputs.token_streams import Piece, is_continuation, join_pieces

# Chunks start small, for an early first result, and double to a size that sorts well into batches.
# Run folders number their work by chunk, so these sizes are part of their format.
_FIRST_CHUNK_BYTES = 1 << 14
_FIRST_CHUNK_DOCUMENTS = 64
_CHUNK_DOUBLINGS = 6


class _Digest:
    """A running digest of documents, and of their indices and ids."""

    def __init__(self, first_index: int) -> None:
        self._first, self.text, self._layout = first_index, hashlib.sha256(), hashlib.sha256()

    def update(self, document: Document, size: int, fingerprint: bytes) -> None:
        self.text.update(fingerprint)
        self._layout.update(f"{document.index - self._first} {size} {document.id!a} ".encode())

    def hexdigest(self) -> str:
        return hashlib.sha256(self.text.digest() + self._layout.digest()).hexdigest()


class Corpus:
    """Reads this process's shards of the input, as chunks of documents. Its ledger covers what has been read."""

    def __init__(
        self,
        texts: Any,
        protocol: Protocol,
        chat: Callable[[int, Chat, str | None], Document],
        vocabulary: int,
        shards: Sequence[int] | None = None,
        refusals: Mapping[str, str] | None = None,
        as_one_chunk: bool = False,
        expand: Callable[[Row, int], list[Document]] | None = None,
    ) -> None:
        """Prepare to read `texts`. `chat` makes a document of a chat, and `refusals` has a message by refused kind.

        `shards` has the number of each shard's first file. If the rows are multiple-choice items, `expand` makes
        the documents of each, numbered from an index. They then share a chunk.
        """
        self.source = source = as_source(texts)
        self.group_by = source.group_by
        if self.group_by and (source.join or protocol.text == "joined"):
            cause = option("join", True) if source.join else f"The {protocol.name} protocol"
            raise PplError(
                f"{cause} makes one document of all rows, so {option('group_by')} has nothing to divide. "
                "Score each row by itself, or each group in a run of its own."
            )
        self._protocol = protocol
        self._chat = chat
        self._vocabulary = vocabulary
        self._refusals = refusals or {}
        self._as_one_chunk, self._expand = as_one_chunk, expand
        self._is_one_document = source.join or protocol.text != "each"
        # Whether each file can be read without the others. Any other input is one shard.
        self.is_by_file = isinstance(source.rows, RowsByFile) and not self._is_one_document
        self._sizes = [size or 0 for _, size in source.files] if self.is_by_file else [0]
        self._given_shards = shards
        self.divide()
        self._begin()

    def divide(
        self,
        rank: int = 0,
        count: int = 1,
        shards: Sequence[int] | None = None,
        jobs: Mapping[int, Team] | None = None,
    ) -> None:
        """Choose the shards that this process reads. A run that is resumed gives its `shards` and its `jobs`."""
        job, job_count = self.source.shard or (0, 1)
        # All jobs must find the same shards, however many processes each has.
        among = job_count if self.source.shard else count
        shards = shards or self._given_shards
        if not shards or (len(shards) > 1 and not self.is_by_file):
            shards, jobs = shards_of(self._sizes, among), None
        self.shards = shards
        self._files = [range(len(self._sizes))[a:b] for a, b in pairwise([*self.shards, None])]
        sizes = [sum(self._sizes[file] for file in files) for files in self._files]
        self.jobs = assign_shards(dict(enumerate(sizes)), job, job_count) if jobs is None else jobs
        parts = {shard: int(sizes[shard] * team.fraction) for shard, team in self.jobs.items()}
        self.ranks = assign_shards(parts, rank, count)
        self._is_one_of_many = count > 1
        total = sum(sizes) + len(sizes)
        weights = {shard: (sizes[shard] + 1) / total for shard in self.ranks}
        self._read_fraction = sum(weights.values())
        self._scored_fraction = sum(
            weight * self.jobs[shard].fraction * self.ranks[shard].fraction
            for shard, weight in weights.items()
        )

    def _begin(self) -> None:
        self.ledger = Ledger(self.group_by)
        self._size = self._next_index = self._next_row = 0
        self._exhausted = self._is_in_a_row = False
        # The digests of all that this process reads, as if it were one file: the whole's, and each group's.
        self._stream_digest: _Digest | None = None
        self._group_digests: dict[Group, Any] = defaultdict(hashlib.sha256)
        self._groups: dict[Group, int] = {WHOLE: 0}
        # For the documents of the next chunk: a row of a `Grouping` for the whole, and then for each field.
        self._places: list[int] = []

    @cached_property
    def listing(self) -> list[str]:
        """Digests of the files' names below their common folder, and of their sizes."""
        names, sizes = [name for name, _ in self.source.files], [size for _, size in self.source.files]
        return [hashlib.sha256(ascii(each).encode()).hexdigest() for each in (relative_names(names), sizes)]

    @property
    def is_partial(self) -> bool:
        """Whether this job scores only some of the documents of a file."""
        return any(len(team.weights) > 1 for team in self.jobs.values())

    @property
    def stream_digest(self) -> str:
        """The `Ledger.digest` that this process's documents would have in one file."""
        return (self._stream_digest or _Digest(0)).hexdigest()

    def joined_digest(self, group: Group = WHOLE) -> str | None:
        """The `Ledger.text_digest` that the documents would have in one file, if this process has read them all."""
        if len(self.ranks) < len(self.shards):
            return None
        digest = self._group_digests[group] if group else (self._stream_digest or _Digest(0)).text
        return str(digest.hexdigest()[:DIGEST_CHARACTERS])

    def estimated_size(self) -> float | None:
        """The bytes that this process has to score."""
        fraction = self._read_fraction if self._exhausted else self.source.fraction()
        return self._size / fraction * self._scored_fraction if fraction else None

    def numbering(self, name: str = "indices") -> Callable[[int], int]:
        """Turns a document's index, or with "rows" a row's number, into that in the whole corpus, once it is read."""
        if not self._is_one_of_many:
            return lambda number: number
        firsts = self.ledger.firsts(name)
        return lambda number: int(firsts(self.shards[number >> FILE_SHIFT])) + number % (1 << FILE_SHIFT)

    def chunks(self, only: Collection[int] | None = None) -> Iterator[Chunk]:
        """Read this process's shards from the start, or `only` some of them."""
        self._begin()
        for shard in self.ranks if only is None else only:
            yield from self._chunk_shard(shard)
        self._exhausted = True
        record_warnings(list(self.source.warnings))

    def _chunk_shard(self, number: int) -> Iterator[Chunk]:
        if self._is_one_of_many:
            # Nobody knows yet how many documents come before, so these numbers only keep the order.
            self._next_index = self._next_row = number << FILE_SHIFT
        shard = Shard(self._next_index, self._next_row, self.jobs[number], self.ranks[number])
        digest = _Digest(shard.first_document)
        self._stream_digest = self._stream_digest or digest
        documents = self._read_shard(number, digest)
        # Items give no early result anyway, and a large chunk has more of equal length to read together.
        starts_small = number == 0 and not self._expand
        for place, first in enumerate(documents):
            doublings = min(place, _CHUNK_DOUBLINGS) if starts_small else _CHUNK_DOUBLINGS
            full_size = self._size - first.size + (_FIRST_CHUNK_BYTES << doublings)
            taken = []
            for document in chain([first], documents):
                taken.append(document)
                is_full = self._size >= full_size or len(taken) >= _FIRST_CHUNK_DOCUMENTS << doublings
                if is_full and not (self._as_one_chunk or (self._expand and self._is_in_a_row)):
                    break
            table, self._places = np.array(self._places, np.int64).reshape(len(taken), -1, 4), []
            groups = list(self._groups)
            whole, *others = (Grouping(groups, rows) for rows in table.swapaxes(0, 1))
            groupings = dict(zip(self.group_by, others, strict=True))
            chunk_number = number * CHUNKS_PER_SHARD + place
            yield Chunk(chunk_number, taken, digest.hexdigest(), whole, groupings, self.source.reading, shard)

    def _list_files(self, shard: int) -> Iterator[tuple[int, str | None, Iterable[Row]]]:
        rows = self.source.rows
        if self._is_one_document:
            yield 0, None, rows()
        elif isinstance(rows, RowsByFile):
            for number in self._files[shard]:
                yield number, self.source.files[number][0], rows.of_file(number)
        else:
            number = None
            for number, (name, own) in enumerate(groupby(rows(), lambda row: row.place.file)):
                yield number, name, own
            if number is None:
                yield 0, None, ()

    def _read_shard(self, shard: int, shard_digest: _Digest) -> Iterator[Document]:
        """Read a shard's documents, and enter each in the ledger and the digests."""
        for at, (file, name, rows) in enumerate(self._list_files(shard)):
            first_index, tally = self._next_index, Tally(name=name)
            self.ledger.enter(WHOLE, file, tally)
            # Digests that begin together are one object, so most text is hashed once.
            digest = _Digest(first_index) if at else shard_digest
            digests = {digest, shard_digest, self._stream_digest or digest}
            groups: dict[Group, tuple[Tally, Any]] = {}
            for document in self._combine(self._read_documents(rows, tally)):
                size = document.size
                fingerprint = document.fingerprint() if size else b""
                for each in digests:
                    each.update(document, size, fingerprint)
                self._places += 0, file, tally.size, document.index - first_index
                _count(tally, document, size)
                for group in zip(self.group_by, document.origin.groups, strict=True):
                    if group not in groups:
                        groups[group] = Tally(), hashlib.sha256()
                        self.ledger.enter(group, file, groups[group][0])
                        # Not when ledgers are merged, since all the scoring would then be lost.
                        if len(self.ledger.values[group[0]]) > MOST_GROUPS:
                            raise too_many_groups_error(group[0])
                    own, text = groups[group]
                    self._places += (
                        self._groups.setdefault(group, len(self._groups)),
                        file,
                        own.size,
                        own.indices,
                    )
                    _count(own, document, size)
                    own.indices += 1
                    text.update(fingerprint)
                    self._group_digests[group].update(fingerprint)
                self._size += size
                yield document
            tally.indices = self._next_index - first_index
            tally.text, tally.digest = digest.text.hexdigest(), digest.hexdigest()
            for own, text in groups.values():
                own.text = text.hexdigest()

    def _combine(self, documents: Iterator[Document]) -> Iterator[Document]:
        if self.source.join or self._protocol.text == "joined":
            documents = _join_documents(documents)
        if self._protocol.text == "single":
            documents = _take_only_document(documents, self._protocol.name)
        return documents

    def _read_documents(self, rows: Iterable[Row], tally: Tally) -> Iterator[Document]:
        for row in rows:
            try:
                documents = self._read_row(row, self._next_row, self._next_index, tally)
            except BadRowError as error:
                if not self.source.skip_bad_rows:
                    raise BadRowError(f"{row.where}: {error}") from None
                tally.skipped_rows += 1
                documents = []
            tally.rows += 1
            self._next_row += 1
            self._next_index += len(documents) or 1
            for document in documents:
                for omission in document.omissions:
                    tally.omissions[omission] = tally.omissions.get(omission, 0) + 1
                self._is_in_a_row = document is not documents[-1]
                yield document

    def _read_row(self, row: Row, number: int, index: int, tally: Tally) -> list[Document]:
        if isinstance(row.content, BadRowError):
            raise row.content
        checksum = None if row.place.file is None else row.checksum()
        origin = Origin(row.place, number, checksum, self.group_by and name_groups(row, self.group_by))
        row = standardize_row(row, Mode.PYTHON_ITEM if self._expand else Mode.PYTHON)
        if row.fields not in tally.fields:
            tally.fields.append(row.fields)
        if self._expand:
            return [replace(document, origin=origin) for document in self._expand(row, index)]
        if type(row.content) is str and "text" not in self._refusals:
            # The usual row, which needs no copy.
            return [Document(index, "text", utf8(row.content), id=row.id, origin=origin)]
        documents = enumerate(self._make_documents(row, index), index)
        return [replace(document, index=at, origin=origin) for at, document in documents]

    def _make_documents(self, row: Row, index: int) -> list[Document]:
        if isinstance(row.content, Piece):
            self._refuse("ids")
            return [row.content.numbered(index, self._vocabulary)]
        if isinstance(row.content, Document):
            found: Chat | list[Document] = [row.content]
        else:
            found = make_documents(row.kind or "text", row.content, index, row.id, self.source.chats)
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


def _count(tally: Tally, document: Document, size: int) -> None:
    tally.size += size
    if size and document.kind not in tally.kinds:
        tally.kinds += (document.kind,)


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
        if isinstance(document, Piece) and count == 1:
            yield from join_pieces(chain([document], documents))
            return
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
    filled: Iterator[Any] = chain((document for document in documents if document.size), [None])
    for document, following in pairwise(filled):
        if following is not None and not is_continuation(following):
            raise PplError(
                f"The {protocol} protocol scores one document, and there are more. "
                f"Give one file, or use {option('join', True)}."
            )
        yield replace(document, text=document.text.removesuffix(b"\n"))
