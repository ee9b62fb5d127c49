"""Perplexity of causal language models, without a tokens × vocabulary matrix."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl.errors import PplError, PplWarning
from ppl.results import CompletionScore, DocumentScore, Result, from_probabilities

if TYPE_CHECKING:
    from fused_logprobs import (
        Head,
        TokenDivergence,
        TokenStats,
        logit_logprobs,
        token_divergence,
        token_logprobs,
        token_stats,
    )
    from ppl.comparing.live import compare
    from ppl.comparing.saved import compare_runs
    from ppl.comparison import Comparison
    from ppl.scorer import Scorer, perplexity
    from ppl.text.sources import read
    from ppl.tokens import TokenScore, TokenScores

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "CompletionScore",
    "DocumentScore",
    "Head",
    "PplError",
    "PplWarning",
    "Result",
    "Scorer",
    "TokenDivergence",
    "TokenScore",
    "TokenScores",
    "TokenStats",
    "compare",
    "compare_runs",
    "from_probabilities",
    "logit_logprobs",
    "perplexity",
    "read",
    "token_divergence",
    "token_logprobs",
    "token_stats",
]

# Imported on first use, so that `import ppl` brings in neither torch nor transformers.
_LAZY = {
    "fused_logprobs": (
        "Head",
        "TokenDivergence",
        "TokenStats",
        "logit_logprobs",
        "token_divergence",
        "token_logprobs",
        "token_stats",
    ),
    "ppl.comparing.live": ("compare",),
    "ppl.comparing.saved": ("compare_runs",),
    "ppl.comparison": ("Comparison",),
    "ppl.scorer": ("Scorer", "perplexity"),
    "ppl.text.sources": ("read",),
    "ppl.tokens": ("TokenScore", "TokenScores"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(module), name)
    if name == "compat":
        return import_module("ppl.compat")
    raise AttributeError(f"module 'ppl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
