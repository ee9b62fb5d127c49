"""A chunk: neighbouring documents, and where each lies in its file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ppl.core.arrays import group_places
from ppl.core.intervals import BLOCK_BYTES, FILE_SHIFT
from ppl.inputs.documents import Document
from ppl.inputs.ledger import Group
from ppl.inputs.shards import Team

# A chunk's number is its shard's times this, plus its place in that shard.
CHUNKS_PER_SHARD = 10**8


@dataclass(frozen=True)
class Shard:
    """One file, or several small ones. What is saved of it counts from its own start, whatever comes before it."""

    # The numbers that this process gives its first document and its first row.
    first_document: int = 0
    first_row: int = 0
    # The jobs that share it, and the processes that share this job's part.
    jobs: Team = field(default_factory=Team)
    ranks: Team = field(default_factory=Team)


@dataclass(frozen=True)
class Grouping:
    """How one field divides the documents of a chunk, or with a single group, how they lie in the whole corpus."""

    groups: Sequence[Group]
    # A row for each document: its place in `groups`, its file, and its first byte and index in that group and file.
    table: np.ndarray

    def blocks(self, documents: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The keys of the blocks that hold these bytes, of the documents at these places in the chunk."""
        _, files, starts, _ = self.table.T
        return (files << FILE_SHIFT)[documents] + (starts[documents] + offsets) // BLOCK_BYTES

    def indices(self, documents: np.ndarray) -> np.ndarray:
        """The keys of the documents at these places in the chunk."""
        _, files, _, indices = self.table.T
        return ((files << FILE_SHIFT) + indices)[documents]

    def split(self, documents: np.ndarray) -> Iterator[tuple[Group, np.ndarray]]:
        """Divide these places in the chunk among the groups."""
        return ((self.groups[at], own) for at, own in group_places(self.table[documents, 0]))


@dataclass(frozen=True)
class Chunk:
    """Neighbouring documents of one shard. Chunks depend on neither tokenizer, batch size nor processes."""

    number: int
    documents: list[Document]
    # The digest of its shard up to this chunk's end.
    digest: str
    whole: Grouping
    groupings: Mapping[str, Grouping]
    # How the input was read: `Source.reading`.
    reading: Mapping[str, Any]
    shard: Shard

    @cached_property
    def size(self) -> int:
        return sum(document.size for document in self.documents)

    @cached_property
    def indices(self) -> np.ndarray:
        """Its documents' indices, which have gaps where bad rows were skipped."""
        return np.array([document.index for document in self.documents], np.int64)

    def document(self, index: int) -> Document:
        return self.documents[np.searchsorted(self.indices, index)]

    def take(self, first: int, stop: int) -> "Chunk":
        """The same chunk with only some of its documents."""
        if (first, stop) == (0, len(self.documents)):
            return self
        whole, *others = (
            replace(it, table=it.table[first:stop]) for it in (self.whole, *self.groupings.values())
        )
        groupings = dict(zip(self.groupings, others, strict=True))
        return replace(self, documents=self.documents[first:stop], whole=whole, groupings=groupings)
