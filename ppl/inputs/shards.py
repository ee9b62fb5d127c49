"""How files are gathered into shards, and which processes read each. All work this out alone, from the files' sizes."""

import heapq
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

# A file of this size on disk is a shard. Smaller neighbours are gathered up to it, so that their batches are full.
SHARD_BYTES = 1 << 24
# Less is gathered if a process would otherwise get fewer shards than this, since few are hard to balance.
_LEAST_SHARDS_EACH = 16
# A shard that is this much of an even share, or more, is shared.
_SHARED_PERCENT = 120
# No process reads a shard to score less than this much of it, or of an even share.
_SLIVER_PERCENT = 10


class Team(NamedTuple):
    """The processes that read one shard. Each scores a part of it, in proportion to its weight."""

    weights: Sequence[int] = (1,)
    # This process's place among them.
    place: int = 0

    @property
    def fraction(self) -> float:
        return self.weights[self.place] / sum(self.weights)


def shards_of(sizes: Sequence[int], processes: int = 1) -> list[int]:
    """The number of each shard's first file, for files of these sizes."""
    enough = SHARD_BYTES
    if processes > 1:
        enough = min(enough, sum(sizes) // (_LEAST_SHARDS_EACH * processes))
    firsts, gathered = [0], 0
    for number, size in enumerate(sizes):
        if gathered and max(gathered, size) >= enough:
            firsts.append(number)
            gathered = 0
        gathered += size
    return firsts


def assign_shards(sizes: dict[int, int], rank: int, count: int) -> dict[int, Team]:
    """The shards that this process reads, in order. It is all in integers, so that unlike machines agree."""
    sizes = {shard: max(size, 1) * count for shard, size in sizes.items()}
    share = sum(sizes.values()) // count
    shared = {
        shard: size
        for shard, size in sizes.items()
        if len(sizes) < count or size * 100 >= share * _SHARED_PERCENT
    }
    own, loads = {}, [(0, process) for process in range(count)]
    # The largest shard goes to whoever has least so far.
    for shard in sorted(sizes.keys() - shared.keys(), key=lambda shard: (-sizes[shard], shard)):
        load, process = loads[0]
        heapq.heapreplace(loads, (load + sizes[shard], process))
        if process == rank:
            own[shard] = Team()
    # The shared shards lie end to end, and each process takes a stretch as long as the room that it has left.
    rooms = [max(share - load, 0) for load, _ in sorted(loads, key=lambda each: each[1])]
    room, needed = max(sum(rooms), 1), sum(shared.values())
    stretches = list(pairwise(end * needed // room for end in accumulate(rooms, initial=0)))
    for shard, (start, stop) in zip(shared, pairwise(accumulate(shared.values(), initial=0)), strict=True):
        if start < stretches[rank][1] and stretches[rank][0] < stop:
            overlaps = [min(stop, high) - max(start, low) for low, high in stretches]
            least = min(max(min(share, stop - start) * _SLIVER_PERCENT // 100, 1), max(overlaps))
            members = [process for process, overlap in enumerate(overlaps) if overlap >= least]
            if rank in members:
                own[shard] = Team([overlaps[process] for process in members], members.index(rank))
    return dict(sorted(own.items()))
