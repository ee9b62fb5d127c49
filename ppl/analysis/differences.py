"""The comparison of two models, from their totals and from where their predictions diverge."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.gaps import DocumentGaps, TokenGaps, gaps_between
from ppl.analysis.percentiles import Histogram
from ppl.analysis.positions import ContextSums
from ppl.analysis.totals import Totals
from ppl.core.intervals import BlockSums, mean_interval
from ppl.errors import PplError, warn
from ppl.inputs.chunks import Chunk
from ppl.inputs.ledger import WHOLE, Group, Ledger
from ppl.results.comparison import Comparison, KlConfidenceBin, KlPositionBin
from ppl.results.corpus import Result
from ppl.results.values import each_group
from ppl.scoring.token_table import TokenTable

_MOST_UNSHARED_BYTES = 0.001
_PERCENTILES = (0, 0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)
_CONFIDENCE_EDGES = (0.0, 0.01, 0.1, 0.5, 0.9, 0.99, 1.0)
# The values of each token whose means and covariances are kept. The gap is the other model's loss less the base's.
_BASE_NLL, _GAP, _KL, _DELTA_P, _DELTA_P_SQUARED, _AGREES = range(6)


class Divergence(Accumulator):
    """How closely the second model of a run follows the first, in fixed memory."""

    needs = frozenset({"kl", "window_offset", "context"})

    def __init__(self) -> None:
        self._count, self._sums, self._products = 0, np.zeros(6), np.zeros((6, 6))
        self._histograms = {_KL: Histogram(), _DELTA_P: Histogram()}
        self._by_context = ContextSums()
        # Tokens and their KL, by the base's probability of the true token.
        self._by_confidence = np.zeros((2, len(_CONFIDENCE_EDGES) - 1))
        self._kl_blocks = BlockSums()
        self._tokens = TokenGaps()

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        base, other = tokens.of_model(0), tokens.of_model(1)
        self._tokens.add(chunk, base, other)
        kl, confidence = other["kl"].astype(np.float64), np.exp(-base["nll"])
        gaps, changes = gaps_between(base["nll"], other["nll"]), np.exp(-other["nll"]) - confidence
        values = np.array([base["nll"], gaps, kl, changes, changes**2, other["argmax"] == base["argmax"]])
        self._count += len(kl)
        with np.errstate(invalid="ignore"):
            self._sums += values.sum(axis=1)
            # Not a matmul, which would wake the threads of numpy's BLAS beside torch's.
            self._products += np.einsum("it,jt->ij", values, values)
        for row, histogram in self._histograms.items():
            histogram.add(values[row])
        self._by_context.add(tokens["context"], kl)
        bins = np.searchsorted(_CONFIDENCE_EDGES[1:-1], confidence, "right")
        self._by_confidence += [np.bincount(bins, it, len(_CONFIDENCE_EDGES) - 1) for it in (None, kl)]
        self._kl_blocks.add(other["block"], kl, other["tokens"], other["bytes"])

    def place(self, ledger: Ledger) -> None:
        self._kl_blocks = self._kl_blocks.placed(ledger.firsts("blocks"))

    def merge(self, other: "Divergence") -> None:
        self._tokens.merge(other._tokens)
        self._count += other._count
        with np.errstate(invalid="ignore"):
            self._sums += other._sums
            self._products += other._products
        for row, histogram in self._histograms.items():
            histogram.merge(other._histograms[row])
        self._by_context.merge(other._by_context)
        self._by_confidence += other._by_confidence
        self._kl_blocks += other._kl_blocks

    def fields(self, base: Result, other: Result) -> dict[str, Any]:
        """The fields that this accumulator gives the `Comparison` of these results."""
        means, interval = self._sums / self._count, mean_interval([self._kl_blocks], [], "tokens")
        kl, changes = self._histograms.values()
        by_position = tuple(
            KlPositionBin(first, last, count, total / count)
            for first, last, count, total in self._by_context.list_bins()
        )
        by_confidence = zip(pairwise(_CONFIDENCE_EDGES), *self._by_confidence.tolist(), strict=True)
        return {
            "kl_interval": interval and (max(interval[0], 0.0), interval[1]),
            "kl_percentiles": {f"{it:g}": kl.percentile(it) for it in _PERCENTILES},
            "kl_by_position": None if base.by_position is None else by_position,
            "kl_by_confidence": tuple(
                KlConfidenceBin(low, high, int(count), total / count)
                for (low, high), count, total in by_confidence
                if count
            ),
            "top_tokens": self._tokens.toward(other.nll - base.nll),
            "delta_p_mean": float(means[_DELTA_P]),
            "delta_p_rms": math.sqrt(means[_DELTA_P_SQUARED]),
            "delta_p_percentiles": {f"{it:g}": changes.interpolated_percentile(it) for it in _PERCENTILES},
            **self._estimate_errors(means, base.perplexity, other.perplexity),
        }

    @np.errstate(all="ignore")
    def _estimate_errors(self, means: np.ndarray, base: float, other: float) -> dict[str, Any]:
        """The standard errors and the correlation as llama.cpp gives them, as if tokens were independent."""
        covariance = (self._products / self._count - np.outer(means, means)) / (self._count - 1)

        def error(slopes: dict[int, float]) -> np.float64:
            """The error of a function of the means, from its slope in each."""
            weights = np.array(list(slopes.values()))
            return np.sqrt(np.maximum(weights @ covariance[np.ix_([*slopes], [*slopes])] @ weights, 0))

        errors = {
            "base_perplexity": error({_BASE_NLL: base}),
            "perplexity": error({_BASE_NLL: other, _GAP: other}),
            "perplexity_difference": error({_BASE_NLL: other - base, _GAP: other}),
            "ratio": error({_GAP: other / base}),
            "log_ratio": error({_GAP: 1}),
            "kl": error({_KL: 1}),
            "delta_p_mean": error({_DELTA_P: 1}),
            "delta_p_rms": error({_DELTA_P_SQUARED: 0.5 / (np.sqrt(means[_DELTA_P_SQUARED]) or 1)}),
            "top1_agreement": error({_AGREES: 1}),
        }
        spreads = error({_BASE_NLL: 1}) * error({_BASE_NLL: 1, _GAP: 1})
        correlation = covariance[_BASE_NLL, [_BASE_NLL, _GAP]].sum() / spreads
        return {
            "standard_errors": {name: float(it) if np.isfinite(it) else None for name, it in errors.items()},
            "correlation": float(correlation.clip(-1, 1)) if np.isfinite(correlation) else None,
        }


def pair(
    results: Sequence[Result],
    blocks: Sequence[BlockSums],
    by_byte: bool,
    documents: DocumentGaps | None = None,
) -> Comparison:
    """The comparison of a base and another model on one text, whether they were scored now or earlier."""
    base, other = results
    interval = blocks[1].ratio_interval(blocks[0], "bytes" if by_byte else "tokens")
    top = () if documents is None else documents.toward(other.nll - base.nll)
    return Comparison(base, other, interval, "byte" if by_byte else "token", top_documents=top)


def compare_totals(
    totals: Sequence[Totals], results: Sequence[Result], documents: DocumentGaps, divergence: Divergence
) -> Comparison:
    """Compare the totals of one run with both models, or of a run for each. Only one run gives a KL."""
    by_byte = len(totals) > 1
    sides = [(totals[0], 0), (totals[-1], int(not by_byte))]

    def of_part(tally: Group, results: Sequence[Result], documents: DocumentGaps | None = None) -> Comparison:
        base, other = (own.sums(model, tally) for own, model in sides)
        paired = pair(results, (base.blocks, other.blocks), by_byte, documents)
        return (
            paired
            if by_byte
            else replace(paired, kl=other.kl / other.tokens, top1_agreement=other.agreeing / other.tokens)
        )

    groups = each_group(
        lambda tally: of_part(tally, [own.result_of(tally, model) for own, model in sides]),
        totals[0].groups(),
    )
    whole = replace(of_part(WHOLE, results, documents), groups=groups)
    renumber = totals[0].corpus.numbering()
    whole = replace(
        whole, top_documents=tuple(replace(it, index=renumber(it.index)) for it in whole.top_documents)
    )
    if by_byte:
        _check_same_bytes(*results)
        return whole
    fields = divergence.fields(*results)
    fields["top_tokens"] = tuple(
        replace(gap, document=renumber(gap.document)) for gap in fields["top_tokens"]
    )
    return replace(whole, **fields)


def _check_same_bytes(base: Result, other: Result) -> None:
    if not (base.bytes and other.bytes and base.bytes != other.bytes):
        return
    problem = (
        f"The models scored different bytes ({base.bytes:,} and {other.bytes:,}), since a token across "
        "the end of a prompt is scored whole."
    )
    if abs(base.bytes - other.bytes) > _MOST_UNSHARED_BYTES * base.bytes:
        raise PplError(
            f"{problem} That would skew the ratio. Move a prompt's last space or part of a word to its completion."
        )
    warn(f"{problem} Each model's loss is divided by its own bytes.")
