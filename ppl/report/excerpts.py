"""Parts of documents with their tokens' figures, as they are kept during a run."""

from dataclasses import dataclass, replace

import numpy as np

from ppl.core.intervals import BYTES_PER_ID
from ppl.core.utf8 import character_start
from ppl.inputs.documents import Document, document_name
from ppl.report.characters import shortened
from ppl.scoring.figures import Figures

MOST_IN_ID = 80
_FIGURES = ("position", "nll", "rank", "argmax", "kl")


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a document. Each row's `start` and `stop` are bytes of it; a token id counts as four."""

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

    def take(self, rows: np.ndarray | slice) -> "Excerpt":
        return replace(self, rows=self.rows.take(rows))

    def joined(self, other: "Excerpt") -> "Excerpt":
        """The same stretch, with the rows of both."""
        rows = Figures.concatenate([self.rows, other.rows])
        return replace(self, rows=rows.take(np.argsort(rows["position"])))
