"""Compare one model of a run with the first."""

import warnings

import numpy as np

from ppl.analysis.agreement import Agreement
from ppl.analysis.collector import Collector, DocumentSums, Scored
from ppl.analysis.gaps import DocumentGaps, TokenGaps
from ppl.analysis.totals import Evaluation
from ppl.comparison import Comparison
from ppl.errors import PplWarning


class Differences(Collector):
    """Where model number `other` differs from model 0. Tokens can be compared only if the two share a track."""

    def __init__(self, other: int) -> None:
        self._other = other
        self._agreement, self._tokens, self._documents = Agreement(), TokenGaps(), DocumentGaps()

    def add(self, scored: Scored) -> None:
        if 0 in scored.models and self._other in scored.models:
            base, other = scored.figures.of_model(0), scored.figures.of_model(self._other)
            self._agreement.add(other["kl"], other["argmax"] == base["argmax"])
            self._tokens.add(scored.unit, base, other)

    def add_documents(self, sums: DocumentSums) -> None:
        indices, ids = np.array([each.index for each in sums.documents]), [each.id for each in sums.documents]
        self._documents.add(indices, ids, sums.nll[:, 0], sums.nll[:, self._other])

    def merge(self, other: "Differences") -> None:
        # Every process has seen every document's sums already.
        self._agreement.merge(other._agreement)
        self._tokens.merge(other._tokens)

    def comparison(self, evaluation: Evaluation) -> Comparison:
        results = evaluation.results()
        base, other, totals = results[0], results[self._other], evaluation.totals[self._other]
        base_blocks, gap = evaluation.totals[0].blocks, other.nll - base.nll
        if self._other < len(evaluation.tracks[0].loaded):
            return Comparison(
                base,
                other,
                totals.blocks.ratio_interval(base_blocks, "tokens"),
                kl=totals.kl / totals.tokens,
                kl_percentiles=self._agreement.kl_percentiles,
                top1_agreement=self._agreement.top1,
                top_tokens=self._tokens.toward(gap),
                top_documents=self._documents.toward(gap),
            )
        if base.bytes != other.bytes:
            warnings.warn(
                f"The models scored different bytes ({base.bytes} and {other.bytes}), which skews the ratio: "
                "a token across the end of a prompt is scored whole. Move a prompt's last space or "
                "part of a word to its completion.",
                PplWarning,
                stacklevel=6,
            )
        interval = totals.blocks.ratio_interval(base_blocks, "bytes")
        return Comparison(base, other, interval, "byte", top_documents=self._documents.toward(gap))
