"""Whole documents, put together from the tokens that several batches and processes have scored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ppl.analysis.accumulators import Accumulator, Metric
from ppl.inputs.corpus import Chunk
from ppl.inputs.documents import Document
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

    def __getstate__(self) -> None:
        """Send nothing to other processes, since the buffer is empty at the end of a run."""

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        if self.needs:
            kept = {"document", "position", "nll", "tokens", "bytes", *self.needs}
            self._held.append(TokenTable({name: tokens[name] for name in kept}))
        else:
            self._held.append(tokens.compacted(by=["document"]))

    def finish(self, chunks: Sequence[Chunk], processes: Processes) -> DocumentTable:
        """Put together the documents of these chunks, which all processes have scored. Every process gets them all."""
        gathered, self._held = processes.gather(self._held, about=chunks[-1].digest), []
        tokens = TokenTable.concatenate([table for held in gathered for table in held])
        documents = [document for chunk in chunks for document in chunk.documents]
        indices = np.array([document.index for document in documents])
        by_model = [tokens.of_model(model).sum_by_document(indices) for model in range(self._models)]
        nll, counts = (np.stack([sums[name] for sums in by_model], 1) for name in ("nll", "tokens"))
        if not (self.needs and len(tokens)):
            return DocumentTable(documents, nll, counts, self._no_scores(nll))
        in_order = tokens.take(np.lexsort((tokens["position"], tokens["document"])))
        table = DocumentTable(documents, nll, counts, scores := self._no_scores(nll), in_order)
        for model in range(self._models) if scores else ():
            for at, document, own in table.with_tokens(model):
                for metric in self._metrics:
                    scores[metric.name][at, model] = metric(document, own)
        return table

    def _no_scores(self, like: np.ndarray) -> dict[str, np.ndarray]:
        return {metric.name: np.full(like.shape, np.nan) for metric in self._metrics}
