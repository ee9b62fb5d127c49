"""Parts of documents with their tokens' figures, as they are kept during a run."""

from dataclasses import dataclass, replace

import numpy as np

from ppl.core.intervals import BYTES_PER_ID
from ppl.core.utf8 import character_start
from ppl.inputs.corpus import Unit
from ppl.inputs.documents import Document, document_name
from ppl.report.characters import shortened
from ppl.scoring.figures import Figures, run_starts

# A corpus of up to this size is kept whole.
WHOLE_BYTES = 1 << 16
MOST_IN_ID = 80
_FIGURES = ("position", "nll", "rank", "argmax", "kl")


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a document. Its rows' `start` and `stop` count its bytes, of which a token id takes four."""

    name: str
    text: bytes
    ids: np.ndarray | None
    rows: Figures
    # Whether the document goes on before it, and after it.
    is_cut: tuple[bool, bool]

    @classmethod
    def of(cls, document: Document, rows: Figures, start: int, stop: int, bos: int | None) -> "Excerpt":
        """A copy, so that the document can be freed. Where ids begin with `bos`, the rows' offsets skip it."""
        start, stop = (character_start(document.text, at) for at in (max(start, 0), min(stop, document.size)))
        starts, sizes, ids = rows["offset"] - start, rows["bytes"], None
        if document.ids is not None:
            ids = document.ids[start // BYTES_PER_ID : stop // BYTES_PER_ID].copy()
            starts += BYTES_PER_ID * int(document.ids[0] == bos)
            sizes = np.full_like(starts, BYTES_PER_ID)
        columns = {name: rows[name].copy() for name in _FIGURES if name in rows}
        columns |= {"start": starts, "stop": np.minimum(starts + sizes, stop - start)}
        name = document_name(document.index, document.id and shortened(document.id, MOST_IN_ID))
        return cls(name, document.text[start:stop], ids, Figures(columns), (start > 0, stop < document.size))

    def joined(self, other: "Excerpt") -> "Excerpt":
        """The same stretch, with the rows of both."""
        rows = Figures.concatenate([self.rows, other.rows])
        return replace(self, rows=rows.take(np.argsort(rows["position"])))


class WholeText:
    """Keeps every token's figures, unless the corpus turns out to be large."""

    def __init__(self, bos: int | None) -> None:
        self._bos = bos
        self._units: dict[int, Unit] = {}
        self._rows: list[Figures] = []
        self.is_kept = True

    def add(self, unit: Unit, figures: Figures) -> None:
        self._keep({unit.number: unit}, [figures], unit.start + unit.size <= WHOLE_BYTES)

    def merge(self, other: "WholeText") -> None:
        self._keep(other._units, other._rows, other.is_kept)

    def excerpts(self) -> dict[int, Excerpt]:
        """Each document that has a scored token, by its index."""
        documents = {document.index: document for unit in self._units.values() for document in unit.documents}
        rows = Figures.concatenate(self._rows)
        rows = rows.take(np.lexsort((rows["position"], rows["document"])))
        starts = run_starts(rows["document"])
        return {
            index: Excerpt.of(documents[index], rows.take(own), 0, WHOLE_BYTES, self._bos)
            for index, own in zip(
                rows["document"][starts].tolist(), np.split(np.arange(len(rows)), starts[1:]), strict=True
            )
        }

    def _keep(self, units: dict[int, Unit], rows: list[Figures], fits: bool) -> None:
        self.is_kept &= fits
        if self.is_kept:
            self._units |= units
            self._rows += rows
        else:
            self._units, self._rows = {}, []
