"""Keep the best few of a stream, whatever order it comes in."""

import heapq
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")
# A merit, then the document's index and the place in it. Those two are negated, so that ties go to the earlier.
Key = tuple[float, int, int]


class Top(Generic[Item]):
    """The items of highest merit. Of all the others, it keeps only the count and the sum of their merits."""

    def __init__(self, size: int, join: Callable[[Item, Item], Item] | None = None) -> None:
        """Start empty. `join` combines two items that have the same key, such as two parts of one passage."""
        self._size, self._join = size, join
        self._items: dict[Key, Item] = {}
        self._heap: list[Key] = []
        self._offered = 0
        self._let_go = 0.0

    @property
    def is_full(self) -> bool:
        return len(self._heap) == self._size

    def offer(
        self, merits: np.ndarray, documents: np.ndarray, places: np.ndarray, make: Callable[[int], Item]
    ) -> None:
        """Consider these candidates, and call `make` for those that get in. A merit of NaN never gets in."""
        (hopeful,) = np.nonzero(merits >= (self._heap[0][0] if self.is_full else -np.inf))
        is_out = np.ones(len(merits), bool)
        for at in hopeful[np.lexsort((places[hopeful], documents[hopeful], -merits[hopeful]))]:
            key = (float(merits[at]), -int(documents[at]), -int(places[at]))
            if self.is_full and key < self._heap[0]:
                break
            self._add(key, make(at))
            is_out[at] = False
        self._offered += len(merits)
        with np.errstate(invalid="ignore"):
            self._let_go += float(merits[is_out].sum())

    def merge(self, other: "Top[Item]") -> None:
        self._offered += other._offered
        self._let_go += other._let_go
        for key, item in other._items.items():
            self._add(key, item)

    def best_first(self) -> dict[Key, Item]:
        return {key: self._items[key] for key in sorted(self._items, reverse=True)}

    def means_without_best(self, counts: tuple[int, ...]) -> dict[int, float]:
        """The mean merit without the best so many, for each count that leaves at least half.

        It adds up what is left. Subtracting from a total would fail on an infinite merit.
        """
        merits = [key[0] for key in self.best_first()]
        return {
            count: sum(merits[count:], self._let_go) / (self._offered - count)
            for count in counts
            if 2 * count <= self._offered
        }

    def _add(self, key: Key, item: Item) -> None:
        if key in self._items and self._join is not None:
            self._items[key] = self._join(self._items[key], item)
            return
        self._items[key] = item
        heapq.heappush(self._heap, key)
        if len(self._heap) > self._size:
            worst = heapq.heappop(self._heap)
            self._let_go += worst[0]
            del self._items[worst]
