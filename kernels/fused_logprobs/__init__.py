"""Log-probabilities of target tokens from hidden states, without a tokens × vocabulary matrix."""

from fused_logprobs.backends import resolve_backend
from fused_logprobs.errors import InputError
from fused_logprobs.head import Head
from fused_logprobs.op import logit_logprobs, token_divergence, token_logprobs, token_stats
from fused_logprobs.results import TokenDivergence, TokenStats, TokenStatsWithVariance

__all__ = [
    "Head",
    "InputError",
    "TokenDivergence",
    "TokenStats",
    "TokenStatsWithVariance",
    "logit_logprobs",
    "resolve_backend",
    "token_divergence",
    "token_logprobs",
    "token_stats",
]
