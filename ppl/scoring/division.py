"""Which of the processes that share a shard scores which part. Each works this out alone, from the same chunks."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise

from ppl.inputs.chunks import CHUNKS_PER_SHARD, Chunk
from ppl.inputs.documents import Document
from ppl.inputs.shards import Team

# A cut moves by up to a share divided by this, if a chunk or a document then stays whole.
_TOLERANCE = 12
# How many chunks wait, in case they are the shard's last.
_MOST_HELD = 32
# A chunk of this size holds a long document, and is cut if it is more than a member has had so far.
_LONG_BYTES = 1 << 22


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
    """Deal each chunk whole to the member who has least. The last few are cut, to even out what remains."""
    count = len(team.weights)
    if count == 1:
        yield from slices
        return
    loads, held = [0] * count, deque[RankSlice]()
    for latest in slices:
        held.append(latest)
        if len(held) > min(2 * count, _MOST_HELD):
            each = held.popleft()
            if each.size > max(_LONG_BYTES, sum(loads) // count):
                yield from _cut([each], team, loads, splits_documents)
                continue
            member = min(range(count), key=lambda at: ((loads[at] + each.size) << 64) // team.weights[at])
            loads[member] += each.size
            if member == team.place:
                yield each
    if held:
        yield from _cut(list(held), team, loads, splits_documents)


def _cut(step: list[RankSlice], team: Team, loads: list[int], splits_documents: bool) -> Iterator[RankSlice]:
    """Lay the slices end to end, give each member a stretch as long as what it lacks, and add that to `loads`."""
    edges = list(accumulate((each.size for each in step), initial=0))
    total, weight = sum(loads) + edges[-1], sum(team.weights)
    lacking = [
        max(own * total // weight + 1 - load, 0) for own, load in zip(team.weights, loads, strict=True)
    ]
    *even, all_lacking = accumulate(lacking)
    wanted = (each * edges[-1] // all_lacking for each in even)
    cuts = [
        0,
        *sorted(_cut_near(at, step, edges, total // len(loads), splits_documents) for at in wanted),
        edges[-1],
    ]
    loads[:] = [load + high - low for load, (low, high) in zip(loads, pairwise(cuts), strict=True)]
    low, high = cuts[team.place : team.place + 2]
    for each, edge in zip(step, edges, strict=False):
        start, stop = max(low - edge, 0), min(high - edge, each.size)
        if start < stop:
            yield replace(each, start=each.start + start, stop=each.start + stop)


def _cut_near(
    wanted: int, step: list[RankSlice], edges: list[int], share: int, splits_documents: bool
) -> int:
    """Cut between chunks if that is near enough, or else between rows, or else inside a document of half a share."""
    at, tolerance = min(bisect_right(edges, wanted), len(step)) - 1, share // _TOLERANCE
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
