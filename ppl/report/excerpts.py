"""Parts of documents with their tokens' figures, and the bounded collections that keep them during a run."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ppl.core.intervals import BYTES_PER_ID
from ppl.inputs.corpus import Unit
from ppl.inputs.documents import Document, document_name
from ppl.report.characters import shortened
from ppl.scoring.figures import Scores, run_starts
from ppl.tokens import character_start

# A corpus of up to this size is kept whole.
WHOLE_BYTES = 1 << 16
MOST_IN_ID = 80
_FIGURES = ("position", "nll", "rank", "argmax", "base_nll", "base_rank", "base_argmax", "kl")

# A merit, and then the document's index and the place in it, both negated: ties go to the earlier.
Standing = tuple[float, int, int]


@dataclass(frozen=True)
class Excerpt:
    """The `start` and `stop` of the rows are bytes of the excerpt, in which a token id takes four."""

    name: str
    text: bytes
    ids: np.ndarray | None
    rows: Scores
    # Whether the document goes on before it, and after it.
    is_cut: tuple[bool, bool]

    @classmethod
    def of(cls, document: Document, rows: Scores, start: int, stop: int, bos: int | None) -> "Excerpt":
        """It shares no memory with the document. Positions leave out `bos`, where ids begin with it."""
        start, stop = (character_start(document.text, at) for at in (max(start, 0), min(stop, document.size)))
        starts, sizes, ids = rows["offset"] - start, rows["bytes"], None
        if document.ids is not None:
            ids = document.ids[start // BYTES_PER_ID : stop // BYTES_PER_ID].copy()
            starts += BYTES_PER_ID * int(document.ids[0] == bos)
            sizes = np.full_like(starts, BYTES_PER_ID)
        columns = {name: rows[name].copy() for name in _FIGURES if name in rows.columns}
        columns |= {"start": starts, "stop": np.minimum(starts + sizes, stop - start)}
        name = document_name(document.index, document.id and shortened(document.id, MOST_IN_ID))
        return cls(name, document.text[start:stop], ids, Scores(columns), (start > 0, stop < document.size))

    def with_rows(self, more: Scores) -> "Excerpt":
        rows = Scores.concatenate([self.rows, more])
        return replace(self, rows=rows.take(np.argsort(rows["position"])))


class Shortlist:
    """The excerpts of highest merit, whatever the order in which they come. Those of one place are joined."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._excerpts: dict[Standing, Excerpt] = {}
        self._heap: list[Standing] = []

    @property
    def is_full(self) -> bool:
        return len(self._heap) == self._size

    def offer(
        self, merits: np.ndarray, documents: np.ndarray, places: np.ndarray, cut: Callable[[int], Excerpt]
    ) -> None:
        """Only the candidates that get in are cut. One whose merit is NaN never does."""
        (hopeful,) = np.nonzero(merits >= (self._heap[0][0] if self.is_full else -np.inf))
        for at in hopeful[np.lexsort((places[hopeful], documents[hopeful], -merits[hopeful]))]:
            standing = (float(merits[at]), -int(documents[at]), -int(places[at]))
            if self.is_full and standing < self._heap[0]:
                return
            self._add(standing, cut(at))

    def merge(self, other: "Shortlist") -> None:
        for standing, excerpt in other._excerpts.items():
            self._add(standing, excerpt)

    def best_first(self) -> dict[Standing, Excerpt]:
        return {standing: self._excerpts[standing] for standing in sorted(self._excerpts, reverse=True)}

    def _add(self, standing: Standing, excerpt: Excerpt) -> None:
        if standing in self._excerpts:
            self._excerpts[standing] = self._excerpts[standing].with_rows(excerpt.rows)
            return
        self._excerpts[standing] = excerpt
        heapq.heappush(self._heap, standing)
        if len(self._heap) > self._size:
            del self._excerpts[heapq.heappop(self._heap)]


class WholeText:
    """Every row, until the corpus turns out to be large."""

    def __init__(self, bos: int | None) -> None:
        self._bos = bos
        self._units: dict[int, Unit] = {}
        self._rows: list[Scores] = []
        self.is_kept = True

    def watch(self, unit: Unit, scores: Scores) -> None:
        self._add({unit.number: unit}, [scores], unit.start + unit.size <= WHOLE_BYTES)

    def merge(self, other: "WholeText") -> None:
        self._add(other._units, other._rows, other.is_kept)

    def excerpts(self) -> dict[int, Excerpt]:
        """Each document that has a scored token, by its index."""
        documents = {document.index: document for unit in self._units.values() for document in unit.documents}
        rows = Scores.concatenate(self._rows)
        rows = rows.take(np.lexsort((rows["position"], rows["document"])))
        starts = run_starts(rows["document"])
        return {
            index: Excerpt.of(documents[index], rows.take(own), 0, WHOLE_BYTES, self._bos)
            for index, own in zip(
                rows["document"][starts].tolist(), np.split(np.arange(len(rows)), starts[1:]), strict=True
            )
        }

    def _add(self, units: dict[int, Unit], rows: list[Scores], fits: bool) -> None:
        self.is_kept &= fits
        if self.is_kept:
            self._units |= units
            self._rows += rows
        else:
            self._units, self._rows = {}, []
