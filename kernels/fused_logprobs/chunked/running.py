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
    """Each row's maximum, sum of exponentials and target logit so far, and on request argmax and entropy."""

    def __init__(self, targets: Tensor, *, argmax: bool = False, entropy: bool = False) -> None:
        self.targets = targets
        self.columns_seen = 0
        self.maximum = torch.full_like(targets, LOWEST, dtype=torch.float32)
        self.total = torch.zeros_like(self.maximum)
        # A target outside the vocabulary is never met, and stays NaN.
        self.target_logit = torch.full_like(self.maximum, math.nan)
        self.argmax = torch.zeros_like(targets)
        # The sum of 2^x · x, where x = log2(e) · (logit - maximum).
        self.moment = torch.zeros_like(self.maximum)
        self._wants_argmax, self._wants_entropy = argmax, entropy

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
        if self._wants_entropy:
            weights = exponents.exp2()
            # A token that is ruled out gives -inf · 0, and adds nothing. A NaN logit shows in the total.
            moment = exponents.mul_(weights).nansum(1)
            self.moment = moment.addcmul_(decay, self.moment).addcmul_(decay * drop, self.total)
        else:
            weights = exponents.exp2_()
        self.total = weights.sum(1).addcmul_(decay, self.total)
        self.maximum = maximum
        self.columns_seen += logits.shape[1]
        return Fold(weights, decay)

    def logprob(self) -> Tensor:
        # The total holds an exact 1 for the maximum, so this is never above 0.
        return (self.target_logit - self.maximum) - self.total.log()

    def entropy(self) -> Tensor:
        return self.total.log() - self.moment / (LOG2_E * self.total)

    def _update_argmax(self, logits: Tensor, improved: Tensor) -> None:
        if logits.device.type == "cpu":
            # A CPU's argmax is not vectorized, and few rows find a new maximum in any one block.
            rows = improved.nonzero().squeeze(1)
            self.argmax[rows] = logits[rows].argmax(1) + self.columns_seen
        else:
            self.argmax = torch.where(improved, logits.argmax(1) + self.columns_seen, self.argmax)
