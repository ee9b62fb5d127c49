"""Which of the processes that share a shard scores which part. Each works this out alone, from the same chunks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, islice, pairwise

from ppl.inputs.chunks import CHUNKS_PER_SHARD, Chunk
from ppl.inputs.documents import Document
from ppl.inputs.shards import Team

# At a shard's end, a cut moves by up to a share divided by this, if a chunk or a document then stays whole.
_TOLERANCE = 12


@dataclass(frozen=True)
class RankSlice:
    """The stretch of a chunk that this process scores.

    It is measured in bytes, with one more for each document, so that an empty one has a place too. A document
    is counted, and a window is scored, by the process in whose stretch it begins.
    """

    chunk: Chunk
    start: int
    stop: int

    @classmethod
    def of(cls, chunk: Chunk) -> "RankSlice":
        return cls(chunk, 0, chunk.size + len(chunk.documents))

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.size == self.chunk.size + len(self.chunk.documents)

    @cached_property
    def edges(self) -> list[int]:
        """Where each document begins, and where the last one ends."""
        return list(accumulate((document.size + 1 for document in self.chunk.documents), initial=0))

    @property
    def counted(self) -> range:
        """The places of the documents that begin in it."""
        return range(bisect_left(self.edges, self.start), bisect_left(self.edges, self.stop))

    @property
    def documents(self) -> list[Document]:
        return self.chunk.documents[self.counted.start : self.counted.stop]

    def narrowed(self) -> "RankSlice":
        """The same stretch, in a chunk that has only the documents that it touches."""
        if self.is_whole:
            return self
        first = bisect_right(self.edges, self.start) - 1
        before = self.edges[first]
        return RankSlice(self.chunk.take(first, self.counted.stop), self.start - before, self.stop - before)


def divide(chunks: Iterable[Chunk], splits_jobs_documents: bool) -> Iterator[RankSlice]:
    """This process's slices. A shard is divided among jobs first, and then among this job's processes."""
    for (_, shard), own in groupby(chunks, lambda chunk: (chunk.number // CHUNKS_PER_SHARD, chunk.shard)):
        slices = map(RankSlice.of, own)
        of_job = map(RankSlice.narrowed, _share(slices, shard.jobs, splits_jobs_documents))
        yield from _share(of_job, shard.ranks, splits_documents=True)


def _share(slices: Iterator[RankSlice], team: Team, splits_documents: bool) -> Iterator[RankSlice]:
    """Take a slice for each member at a time, and cut them into a stretch for each.

    Cuts fall between chunks, and later steps make up for what that gives a member too much or too little.
    """
    count, weight = len(team.weights), sum(team.weights)
    if count == 1:
        yield from slices
        return
    loads, ahead = [0] * count, list[RankSlice]()
    while ahead := ahead + list(islice(slices, 2 * count - len(ahead))):
        is_last = len(ahead) < 2 * count
        step, ahead = (ahead, []) if is_last else (ahead[:count], ahead[count:])
        edges = list(accumulate((each.size for each in step), initial=0))
        total = sum(loads) + edges[-1]
        lacking = [
            max(-(-own * total // weight) - load, 0) for own, load in zip(team.weights, loads, strict=True)
        ]
        *even, all_lacking = accumulate(lacking)
        share = total // count
        rule = share, share // _TOLERANCE if is_last else share, splits_documents
        cuts = [
            0,
            *sorted(_cut_near(each * edges[-1] // all_lacking, step, edges, *rule) for each in even),
            edges[-1],
        ]
        loads = [load + high - low for load, (low, high) in zip(loads, pairwise(cuts), strict=True)]
        low, high = cuts[team.place : team.place + 2]
        for each, edge in zip(step, edges, strict=False):
            start, stop = max(low - edge, 0), min(high - edge, each.size)
            if start < stop:
                yield replace(each, start=each.start + start, stop=each.start + stop)


def _cut_near(
    wanted: int, step: list[RankSlice], edges: list[int], share: int, tolerance: int, splits_documents: bool
) -> int:
    """Cut between chunks if that is near enough, or else between rows, or else inside a document of half a share."""
    at = min(bisect_right(edges, wanted), len(step)) - 1
    if abs((nearest := _nearer(wanted, edges[at], edges[at + 1])) - wanted) <= tolerance:
        return nearest
    own, documents = step[at], step[at].chunk.documents
    shift = edges[at] - own.start
    row = documents[bisect_right(own.edges, wanted - shift) - 1].origin.row
    first, stop = (
        search(documents, row, key=lambda it: it.origin.row) for search in (bisect_left, bisect_right)
    )
    low, high = max(own.edges[first], own.start) + shift, min(own.edges[stop], own.stop) + shift
    nearest = _nearer(wanted, low, high)
    is_too_long = stop - first == 1 and 2 * (high - low) > share and abs(nearest - wanted) > tolerance
    return wanted if splits_documents and is_too_long else nearest


def _nearer(wanted: int, low: int, high: int) -> int:
    return low if wanted - low <= high - wanted else high
