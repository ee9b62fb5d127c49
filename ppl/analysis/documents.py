"""Whole documents, put together from the tokens that several batches and processes have scored."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ppl.analysis.accumulators import Accumulator, Metric
from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.scoring.division import RankSlice
from ppl.scoring.processes import Processes
from ppl.scoring.token_table import TokenTable, run_starts


@dataclass(frozen=True)
class DocumentTable:
    """Neighbouring documents with their scores. Each array has the shape (documents, models)."""

    documents: list[Document]
    nll: np.ndarray
    tokens: np.ndarray
    # By the metric's name. A document with no scored token has NaN.
    metrics: Mapping[str, np.ndarray] = field(default_factory=dict)
    # The columns of the token table that were asked for, in the text's order.
    token_table: TokenTable | None = None
    # Together they hold just these documents.
    chunks: Sequence[Chunk] = ()

    @classmethod
    def side_by_side(cls, tables: Sequence["DocumentTable"]) -> "DocumentTable":
        """The sums of several runs over the same documents."""
        nll, tokens = (np.hstack([getattr(table, name) for table in tables]) for name in ("nll", "tokens"))
        return cls(tables[0].documents, nll, tokens)

    def with_tokens(self, model: int = 0) -> Iterator[tuple[int, Document, TokenTable]]:
        """Each document that has a scored token: its place in this table, itself, and one model's tokens."""
        if self.token_table:
            tokens = self.token_table.of_model(model)
            spans = pairwise([*run_starts(tokens["document"]).tolist(), len(tokens)])
            for at, span in zip(np.flatnonzero(self.tokens[:, model]).tolist(), spans, strict=True):
                yield at, self.documents[at], tokens.take(slice(*span))


class DocumentBuffer(Accumulator):
    """Holds the tokens of unfinished documents. It keeps only their sums, unless `columns` or a metric needs more."""

    def __init__(self, models: int, metrics: Sequence[Metric] = (), columns: Iterable[str] = ()) -> None:
        self._models, self._metrics = models, metrics
        self.needs = frozenset(columns).union(*(metric.needs for metric in metrics))
        self._held: list[TokenTable] = []
        # The long documents that begin here and that others score too, each as a chunk; and all such documents' tokens.
        self._divided: list[Chunk] = []
        self._divided_tokens: list[TokenTable] = []

    def __getstate__(self) -> None:
        """Send nothing to other processes, since the buffer is empty at the end of a run."""

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        if self.needs:
            kept = {"document", "position", "nll", "tokens", "bytes", *self.needs}
            self._held.append(TokenTable({name: tokens[name] for name in kept}))
        else:
            self._held.append(tokens.compacted(by=["document"]))

    def finish(self, slice: RankSlice) -> DocumentTable:
        """Put together the documents that lie wholly in a slice, once it is scored."""
        chunk, first = slice.chunk, slice.counted.start
        stop = max(bisect_right(slice.edges, slice.stop) - 1, first)
        tokens, self._held = TokenTable.concatenate(self._held), []
        if stop < slice.counted.stop:
            self._divided.append(chunk.take(stop, stop + 1))
        if not slice.is_whole:
            is_finished = np.isin(tokens["document"], chunk.indices[first:stop])
            self._divided_tokens.append(tokens.take(~is_finished))
            tokens = tokens.take(is_finished)
        return self._tabulate([chunk.take(first, stop)], tokens)

    def finish_divided(self, processes: Processes) -> DocumentTable:
        """The documents that were divided by window. The first process gets them all, and the others get none."""
        gathered = processes.gather_to_first((self._divided, self._divided_tokens))
        chunks = sorted(
            (chunk for chunks, _ in gathered for chunk in chunks), key=lambda chunk: chunk.indices[0]
        )
        tokens = TokenTable.concatenate([table for _, tables in gathered for table in tables])
        # A document that begins in another job's part is left to that job.
        is_known = np.isin(tokens["document"], [chunk.indices[0] for chunk in chunks])
        return self._tabulate(chunks, tokens.take(is_known))

    def _tabulate(self, chunks: Sequence[Chunk], tokens: TokenTable) -> DocumentTable:
        documents = [document for chunk in chunks for document in chunk.documents]
        indices = np.array([document.index for document in documents], np.int64)
        by_model = [tokens.of_model(model).sum_by_document(indices) for model in range(self._models)]
        nll, counts = (np.stack([sums[name] for sums in by_model], 1) for name in ("nll", "tokens"))
        if not (self.needs and len(tokens)):
            return DocumentTable(documents, nll, counts, self._no_scores(nll), chunks=chunks)
        in_order = tokens.take(np.lexsort((tokens["position"], tokens["document"])))
        table = DocumentTable(documents, nll, counts, scores := self._no_scores(nll), in_order, chunks)
        for model in range(self._models) if scores else ():
            for at, document, own in table.with_tokens(model):
                for metric in self._metrics:
                    scores[metric.name][at, model] = metric(document, own)
        return table

    def _no_scores(self, like: np.ndarray) -> dict[str, np.ndarray]:
        return {metric.name: np.full(like.shape, np.nan) for metric in self._metrics}
