"""Perplexity of causal language models, without a tokens × vocabulary matrix."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl.errors import PplError, PplWarning
from ppl.results.choices import Choices, ItemScore
from ppl.results.comparison import Comparison, KlConfidenceBin, KlPositionBin
from ppl.results.corpus import PositionBin, Result
from ppl.results.documents import CompletionScore, DocumentScore, Filtered
from ppl.results.tokens import TokenScore, TokenScores, WordScore
from ppl.version import __version__ as __version__

if TYPE_CHECKING:
    from fused_logprobs import (
        Head,
        TokenDivergence,
        TokenStats,
        TokenStatsWithVariance,
        logit_logprobs,
        token_divergence,
        token_logprobs,
        token_stats,
    )
    from ppl.analysis.probabilities import from_probabilities
    from ppl.api.comparing import compare
    from ppl.api.filtering import filter_rows
    from ppl.api.leaderboards import leaderboard
    from ppl.api.merging import merge_runs
    from ppl.api.saved_runs import compare_runs
    from ppl.api.scorer import Scorer, perplexity
    from ppl.inputs.reading import read
    from ppl.ranking import Leaderboard

__all__ = [
    "Choices",
    "Comparison",
    "CompletionScore",
    "DocumentScore",
    "Filtered",
    "Head",
    "ItemScore",
    "KlConfidenceBin",
    "KlPositionBin",
    "Leaderboard",
    "PositionBin",
    "PplError",
    "PplWarning",
    "Result",
    "Scorer",
    "TokenDivergence",
    "TokenScore",
    "TokenScores",
    "TokenStats",
    "TokenStatsWithVariance",
    "WordScore",
    "compare",
    "compare_runs",
    "filter_rows",
    "from_probabilities",
    "leaderboard",
    "logit_logprobs",
    "merge_runs",
    "perplexity",
    "read",
    "token_divergence",
    "token_logprobs",
    "token_stats",
]

# Imported on first use, so that `import ppl` brings in neither torch nor transformers.
# The public names that are not listed here or imported above are those of the op.
_MODULES = {
    "Leaderboard": "ppl.ranking",
    "Scorer": "ppl.api.scorer",
    "compare": "ppl.api.comparing",
    "compare_runs": "ppl.api.saved_runs",
    "filter_rows": "ppl.api.filtering",
    "from_probabilities": "ppl.analysis.probabilities",
    "leaderboard": "ppl.api.leaderboards",
    "merge_runs": "ppl.api.merging",
    "perplexity": "ppl.api.scorer",
    "read": "ppl.inputs.reading",
}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(_MODULES.get(name, "fused_logprobs")), name)
    if name == "compat":
        return import_module("ppl.compat")
    raise AttributeError(f"module 'ppl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
