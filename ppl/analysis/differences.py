"""The comparison of two models, from their totals and from where their predictions diverge."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.analysis.gaps import DocumentGaps, TokenGaps
from ppl.analysis.totals import Totals
from ppl.core.intervals import BlockSums, mean_interval
from ppl.errors import PplError, warn
from ppl.inputs.chunks import Chunk
from ppl.inputs.ledger import WHOLE, Group, Ledger
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.results.values import each_group
from ppl.scoring.token_table import TokenTable

_MOST_UNSHARED_BYTES = 0.001
_PERCENTILES = (50, 90, 99, 99.9, 100)
# Percentiles come from a histogram over the logarithm of KL, whose bins are 0.23% wide.
_LEAST_POWER, _MOST_POWER = -10, 4
_BINS_PER_POWER = 1000
_BINS = (_MOST_POWER - _LEAST_POWER) * _BINS_PER_POWER


class Divergence(Accumulator):
    """How closely the second model of a run follows the first, in fixed memory."""

    needs = frozenset({"kl", "window_offset"})

    def __init__(self) -> None:
        # The changes in the true token's probability, and their squares.
        self._sums = np.zeros(2)
        self._largest = 0.0
        # The first bin holds the tokens whose KL is too small to tell from 0.
        self._histogram = np.zeros(_BINS + 1, np.int64)
        self._kl_blocks = BlockSums()
        self._tokens = TokenGaps()

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        base, other = tokens.of_model(0), tokens.of_model(1)
        self._tokens.add(chunk, base, other)
        kl = other["kl"].astype(np.float64)
        changes = np.exp(-other["nll"]) - np.exp(-base["nll"])
        self._sums += changes.sum(), np.square(changes).sum()
        self._largest = max(self._largest, float(kl.max()))
        with np.errstate(divide="ignore"):
            bins = np.ceil((np.log10(kl) - _LEAST_POWER) * _BINS_PER_POWER).clip(0, _BINS)
        self._histogram += np.bincount(bins.astype(np.int64), minlength=_BINS + 1)
        self._kl_blocks.add(other["block"], kl, other["tokens"], other["bytes"])

    def place(self, ledger: Ledger) -> None:
        self._kl_blocks = self._kl_blocks.placed(ledger.firsts("blocks"))

    def merge(self, other: "Divergence") -> None:
        self._tokens.merge(other._tokens)
        self._sums += other._sums
        self._largest = max(self._largest, other._largest)
        self._histogram += other._histogram
        self._kl_blocks += other._kl_blocks

    def fields(self, total_gap: float) -> dict[str, Any]:
        """The fields that this accumulator gives a `Comparison`."""
        change, square = (self._sums / self._histogram.sum()).tolist()
        interval = mean_interval([self._kl_blocks], [], "tokens")
        return {
            "kl_interval": interval and (max(interval[0], 0.0), interval[1]),
            "kl_percentiles": {f"{percent:g}": self._percentile(percent) for percent in _PERCENTILES},
            "top_tokens": self._tokens.toward(total_gap),
            "delta_p_mean": change,
            "delta_p_rms": math.sqrt(square),
        }

    def _percentile(self, percent: float) -> float:
        """The smallest KL that this share of the tokens does not exceed."""
        at = int(np.searchsorted(self._histogram.cumsum(), percent * self._histogram.sum() / 100))
        if not self._histogram[at + 1 :].any():
            return self._largest
        return 10 ** (_LEAST_POWER + (at - 0.5) / _BINS_PER_POWER) if at else 0.0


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
    fields = divergence.fields(whole.other.nll - whole.base.nll)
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
