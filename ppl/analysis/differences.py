"""Compare one model of a run with the first."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.analysis.collector import Collector, DocumentSums, Scored
from ppl.analysis.gaps import DocumentGaps, TokenGaps, place_of
from ppl.analysis.totals import Evaluation
from ppl.comparison import Comparison
from ppl.core.intervals import BlockSums, mean_interval
from ppl.errors import PplError, warn
from ppl.results import each_group
from ppl.scoring.token_table import TokenTable

_MOST_UNSHARED_BYTES = 0.001
_PERCENTILES = (50, 90, 99, 99.9, 100)
# Percentiles come from a histogram over the logarithm of KL, whose bins are 0.23% wide.
_LEAST_POWER, _MOST_POWER = -10, 4
_BINS_PER_POWER = 1000
_BINS = (_MOST_POWER - _LEAST_POWER) * _BINS_PER_POWER


class Agreement:
    """How closely one model's predictions follow another's, in fixed memory."""

    def __init__(self) -> None:
        # The changes in the true token's probability, and their squares.
        self._sums = np.zeros(2)
        self._largest = 0.0
        # The first bin holds the tokens whose KL is too small to tell from 0.
        self._histogram = np.zeros(_BINS + 1, np.int64)
        self._kl_blocks = BlockSums()

    def add(self, base: TokenTable, other: TokenTable) -> None:
        kl = other["kl"].astype(np.float64)
        changes = np.exp(-other["nll"]) - np.exp(-base["nll"])
        self._sums += changes.sum(), np.square(changes).sum()
        self._largest = max(self._largest, float(kl.max()))
        with np.errstate(divide="ignore"):
            bins = np.ceil((np.log10(kl) - _LEAST_POWER) * _BINS_PER_POWER).clip(0, _BINS)
        self._histogram += np.bincount(bins.astype(np.int64), minlength=_BINS + 1)
        self._kl_blocks.add(other["block"], kl, other["tokens"], other["bytes"])

    def merge(self, other: "Agreement") -> None:
        self._sums += other._sums
        self._largest = max(self._largest, other._largest)
        self._histogram += other._histogram
        self._kl_blocks += other._kl_blocks

    def scores(self) -> dict[str, Any]:
        """By their names in a `Comparison`."""
        change, square = (self._sums / self._histogram.sum()).tolist()
        interval = mean_interval([self._kl_blocks], [], "tokens")
        return {
            "kl_interval": interval and (max(interval[0], 0.0), interval[1]),
            "kl_percentiles": {f"{percent:g}": self._percentile(percent) for percent in _PERCENTILES},
            "delta_p_mean": change,
            "delta_p_rms": math.sqrt(square),
        }

    def _percentile(self, percent: float) -> float:
        """The smallest KL that this share of the tokens does not exceed."""
        at = int(np.searchsorted(self._histogram.cumsum(), percent * self._histogram.sum() / 100))
        if not self._histogram[at + 1 :].any():
            return self._largest
        return 10 ** (_LEAST_POWER + (at - 0.5) / _BINS_PER_POWER) if at else 0.0


class Differences(Collector):
    """Where model number `other` differs from model 0. Tokens can be compared only if the two share a run."""

    def __init__(self, other: int) -> None:
        self._other = other
        self._agreement, self._tokens, self._documents = Agreement(), TokenGaps(), DocumentGaps()

    def add(self, scored: Scored) -> None:
        if 0 in scored.models and self._other in scored.models:
            base, other = scored.scores.of_model(0), scored.scores.of_model(self._other)
            self._agreement.add(base, other)
            self._tokens.add(scored.chunk, base, other)

    def add_documents(self, sums: DocumentSums) -> None:
        documents, nlls = sums.documents, (sums.nll[:, 0], sums.nll[:, self._other])
        indices = np.array([each.index for each in documents])
        self._documents.add(indices, lambda at: (documents[at].id, place_of(documents[at])), *nlls)

    def merge(self, other: "Differences") -> None:
        # Every process has seen every document's sums already.
        self._agreement.merge(other._agreement)
        self._tokens.merge(other._tokens)

    def comparison(self, evaluation: Evaluation) -> Comparison:
        whole = self._of_totals(evaluation)
        base, other, gap = whole.base, whole.other, whole.other.nll - whole.base.nll
        groups = each_group(self._of_totals, evaluation.groups)
        whole = replace(whole, top_documents=self._documents.toward(gap), groups=groups)
        if whole.per == "token":
            return replace(whole, **self._agreement.scores(), top_tokens=self._tokens.toward(gap))
        if base.bytes and other.bytes and base.bytes != other.bytes:
            problem = (
                f"The models scored different bytes ({base.bytes:,} and {other.bytes:,}), since a token across "
                "the end of a prompt is scored whole."
            )
            if abs(base.bytes - other.bytes) > _MOST_UNSHARED_BYTES * base.bytes:
                raise PplError(
                    f"{problem} That would skew the ratio. Move a prompt's last space or part of a word to its "
                    "completion."
                )
            warn(f"{problem} Each model's loss is divided by its own bytes.")
        return whole

    def _of_totals(self, evaluation: Evaluation) -> Comparison:
        """All that follows from the totals, which a group has too."""
        base, other = evaluation.result(0), evaluation.result(self._other)
        base_blocks, totals = evaluation.totals[0].blocks, evaluation.totals[self._other]
        if self._other >= len(evaluation.runs[0].loaded):
            return Comparison(base, other, totals.blocks.ratio_interval(base_blocks, "bytes"), "byte")
        interval = totals.blocks.ratio_interval(base_blocks, "tokens")
        return Comparison(
            base,
            other,
            interval,
            kl=totals.kl / totals.tokens,
            top1_agreement=totals.agreeing / totals.tokens,
        )
