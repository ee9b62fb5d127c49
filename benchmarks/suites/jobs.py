"""A model with texts to score, and the answer that they should give."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import ppl
from benchmarks.suites import texts
from benchmarks.suites.loops import Total, reference_loop
from benchmarks.suites.models import Loaded, Model, load


@dataclass(frozen=True)
class WholeJob:
    model: Model
    lengths: tuple[int, ...]
    """Of each document, in tokens."""
    window: int
    stride: int

    def __str__(self) -> str:
        if len(self.lengths) > 1:
            return f"{self.model.name}, {len(self.lengths)} short documents"
        return f"{self.model.name}, one text, window {self.window}, stride {self.stride}"


def short_documents(model: Model, count: int, longest: int) -> WholeJob:
    lengths = random.Random(0).choices(range(longest // 16, longest + 1), k=count)
    return WholeJob(model, tuple(lengths), longest, longest // 2)


@dataclass(frozen=True, eq=False)
class Prepared:
    job: WholeJob
    loaded: Loaded
    texts: list[str]

    @functools.cached_property
    def expected(self) -> Total:
        return reference_loop(self.loaded, self.texts, self.job.window, self.job.stride)

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "model": self.job.model.name,
            "documents": len(self.texts),
            "text_tokens": sum(self.job.lengths),
            "window": self.job.window,
            "stride": self.job.stride,
            "dtype": str(self.loaded.model.dtype).removeprefix("torch."),
        }

    def check(self, found: Total) -> float:
        return check_total(found, self.expected, self.loaded.model.dtype)


def scoring(prepared: Prepared) -> Callable[[], Total]:
    job, loaded = prepared.job, prepared.loaded
    scorer = ppl.Scorer(loaded.model, loaded.tokenizer, window=job.window, stride=job.stride, bos="never")

    def score() -> Total:
        result = scorer.score(prepared.texts)
        return Total(result.nll, result.tokens)

    return score


def check_total(found: Total, expected: Total, dtype: torch.dtype, rounded_sum: bool = False) -> float:
    """Return the error of the mean NLL. In 16 bits, the model's own rounding changes with the batch's shape."""
    assert found.tokens == expected.tokens, f"scored {found.tokens} tokens of {expected.tokens}"
    error = abs(found.nll - expected.nll) / expected.tokens
    allowed = 1e-4 if dtype is torch.float32 else 5e-3
    if rounded_sum:
        allowed += torch.finfo(dtype).eps * expected.nll / expected.tokens
    assert error <= allowed, f"off by {error:.3g} nats a token"
    return error


@functools.lru_cache(maxsize=1)
def prepare(job: WholeJob, device: torch.device) -> Prepared:
    loaded = load(job.model, device)
    return Prepared(job, loaded, texts.documents(loaded.tokenizer, job.lengths))
