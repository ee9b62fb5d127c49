"""The metrics that a user can ask for by name. Each is a score of one document."""

import math
import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ppl.analysis.accumulators import Metric
from ppl.core.options import parse_metric_names
from ppl.inputs.documents import Document
from ppl.scoring.token_table import TokenTable


class MinK(Metric):
    """Min-K%: the mean log-probability of the least likely share of the tokens."""

    name, needs = "min-k", frozenset({"position"})

    def __init__(self, share: float) -> None:
        # A fraction, since in floats 0.29 of 100 tokens is 28.
        self._share = Fraction(str(share))

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"min_k": float(self._share)}

    def __call__(self, document: Document, tokens: TokenTable) -> float:
        count = max(1, math.floor(self._share * len(tokens)))
        return float(np.sort(self._score_tokens(tokens))[:count].mean())

    def _score_tokens(self, tokens: TokenTable) -> np.ndarray:
        return 0.0 - tokens["nll"]


class MinKPlusPlus(MinK):
    """Min-K%++: the same, with each log-probability standardized under the model's own distribution."""

    name, needs = "min-k++", frozenset({"entropy", "rank", "variance"})

    def _score_tokens(self, tokens: TokenTable) -> np.ndarray:
        # The mean of log p is minus the entropy. A variance may have underflowed in float32.
        variance = tokens["variance"].astype(float)
        scores = (tokens["entropy"] - tokens["nll"]) / np.sqrt(variance.clip(np.finfo(np.float32).tiny))
        # With no variance, a first choice is at the mean, and any difference is rounding.
        return np.where((variance == 0) & (tokens["rank"] == 0), 0, scores)


class ZlibRatio(Metric):
    """The mean loss over the text's size after `zlib.compress`. A prompt counts in neither."""

    name, needs = "zlib", frozenset({"position"})

    def __call__(self, document: Document, tokens: TokenTable) -> float:
        text = b"".join(document.text[start:stop] for start, stop in document.spans) or document.text
        return float(tokens["nll"].mean() / len(zlib.compress(text)))


def make_metrics(names: str | Sequence[str] | None, min_k: float) -> list[Metric]:
    known = {metric.name: metric for metric in (MinK(min_k), MinKPlusPlus(min_k), ZlibRatio())}
    return [known[name] for name in parse_metric_names(names)]


def list_refusals(metrics: Sequence[Metric]) -> dict[str, str]:
    """The kinds of document that these metrics cannot score, each with its message."""
    if not any(isinstance(metric, ZlibRatio) for metric in metrics):
        return {}
    return {"ids": "The zlib ratio needs text, and these documents are token ids. Leave that metric out."}
