"""What the op returns. Every field has the shape of the targets, and is 0 where the target is ignored."""

from typing import NamedTuple

from torch import Tensor


class TokenStats(NamedTuple):
    logprob: Tensor
    """The target's log-probability: float32, in nats."""
    entropy: Tensor
    """The entropy of the whole distribution: float32, in nats."""
    argmax: Tensor
    """The first choice, and the lowest index among ties: int64."""
    rank: Tensor
    """How many logits are strictly above the target's, or -1 where `logprob` is NaN: int64."""


class TokenStatsWithVariance(NamedTuple):
    """The fields of `TokenStats`, and one more."""

    logprob: Tensor
    entropy: Tensor
    argmax: Tensor
    rank: Tensor
    variance: Tensor
    """The variance of log p under p, whose mean is minus the entropy: float32, in nats²."""


class TokenDivergence(NamedTuple):
    kl: Tensor
    """KL(base ‖ other), renormalized over the leading columns that both heads have: float32, in nats."""
    base_logprob: Tensor
    logprob: Tensor
    base_argmax: Tensor
    argmax: Tensor
