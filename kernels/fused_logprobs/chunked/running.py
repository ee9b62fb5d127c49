"""A softmax over blocks of logits that arrive from left to right."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
# Finite, so that a block of -inf logits gives exp(-inf) and not exp(-inf + inf).
LOWEST = torch.finfo(torch.float32).min


class Fold(NamedTuple):
    weights: Tensor
    """exp(logit - running maximum), for the block: (rows, columns)."""
    decay: Tensor
    """The factor that moves a sum over earlier blocks to the new maximum: (rows,)."""


class RunningSoftmax:
    """Each row's maximum, sum of exponentials and target logit so far, and on request argmax, entropy and variance."""

    def __init__(
        self, targets: Tensor, *, argmax: bool = False, entropy: bool = False, variance: bool = False
    ) -> None:
        self.targets = targets
        self.columns_seen = 0
        self.maximum = torch.full_like(targets, LOWEST, dtype=torch.float32)
        self.total = torch.zeros_like(self.maximum)
        # A target outside the vocabulary is never met, and stays NaN.
        self.target_logit = torch.full_like(self.maximum, math.nan)
        self.argmax = torch.zeros_like(targets)
        # The sum of 2^x · x, where x = log2(e) · (logit - maximum).
        self.moment = torch.zeros_like(self.maximum)
        # The sum of 2^x · (x - mean)². That of 2^x · x² would lose the digits of a nearly flat distribution.
        self.squares = torch.zeros_like(self.maximum)
        self._wants_argmax, self._wants_moment, self._wants_variance = argmax, entropy or variance, variance

    def fold(self, logits: Tensor) -> Fold:
        """Take in the next (rows, columns) block, and overwrite it."""
        offset = self.targets - self.columns_seen
        column = offset.clamp(0, logits.shape[1] - 1)
        nearest = logits.gather(1, column.unsqueeze(1)).squeeze(1)
        self.target_logit = torch.where(column == offset, nearest, self.target_logit)
        block_maximum = logits.amax(1)
        if self._wants_argmax:
            self._update_argmax(logits, block_maximum > self.maximum)

        maximum = torch.maximum(self.maximum, block_maximum)
        drop = (self.maximum - maximum).mul_(LOG2_E).clamp_min_(LOWEST)
        decay = drop.exp2()
        # On a CPU exp2 is up to three times as fast as exp.
        exponents = logits.sub_(maximum.unsqueeze(1)).mul_(LOG2_E)
        weights = exponents.exp2() if self._wants_moment else exponents.exp2_()
        total = weights.sum(1).addcmul_(decay, self.total)
        if self._wants_moment:
            self._fold_moments(exponents, weights, drop, decay, total)
        self.maximum, self.total = maximum, total
        self.columns_seen += logits.shape[1]
        return Fold(weights, decay)

    def logprob(self) -> Tensor:
        # The total holds an exact 1 for the maximum, so this is never above 0.
        return (self.target_logit - self.maximum) - self.total.log()

    def entropy(self) -> Tensor:
        return self.total.log() - self.moment / (LOG2_E * self.total)

    def variance(self) -> Tensor:
        return self.squares / (LOG2_E**2 * self.total)

    def _fold_moments(
        self, exponents: Tensor, weights: Tensor, drop: Tensor, decay: Tensor, total: Tensor
    ) -> None:
        # A token that is ruled out gives -inf · 0, and adds nothing. A NaN logit shows in the total.
        terms = exponents * weights if self._wants_variance else exponents.mul_(weights)
        moment = terms.nansum(1).addcmul_(decay, self.moment).addcmul_(decay * drop, self.total)
        if self._wants_variance:
            # A total is at least 1, unless every token so far is ruled out.
            mean = moment / total.clamp_min(1)
            shift = self.moment / self.total.clamp_min(1) + drop - mean
            # The decay comes first, or a huge shift would give 0 · inf.
            moved = (decay * self.total * shift * shift).addcmul_(decay, self.squares)
            self.squares = exponents.sub_(mean.unsqueeze(1)).square_().mul_(weights).nansum(1).add_(moved)
        self.moment = moment

    def _update_argmax(self, logits: Tensor, improved: Tensor) -> None:
        if logits.device.type == "cpu":
            # A CPU's argmax is not vectorized, and few rows find a new maximum in any one block.
            rows = improved.nonzero().squeeze(1)
            self.argmax[rows] = logits[rows].argmax(1) + self.columns_seen
        else:
            self.argmax = torch.where(improved, logits.argmax(1) + self.columns_seen, self.argmax)
