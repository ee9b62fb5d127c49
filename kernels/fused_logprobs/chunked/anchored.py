"""A CPU's quickest way to log-probabilities: measure every logit from the target's, not from the maximum.

The target's logit is known beforehand, so the matmul can subtract it as it writes a block. That spares the
two passes that find and subtract a running maximum. The sum overflows only for a wildly unlikely target.
"""

import math

import torch
from torch import Tensor

from fused_logprobs.chunked.blocks import block_shape, matmul_blocks
from fused_logprobs.chunked.running import LOG2_E
from fused_logprobs.head import Head

# Well above where float32 starts to lose digits. It is a loss of 69 nats.
LEAST_PROBABILITY = 1e-30


def anchored_logprobs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """Log-probabilities under a head with no bias and no softcap. A row that this method cannot score gives NaN."""
    columns = targets.clamp(0, head.vocab_size - 1)
    anchors = (hidden.float() * head.weight[columns]).sum(1)
    width = block_shape(hidden.device)[1]
    places = (columns % width).unsqueeze(1)
    # For each block: its sum, and its weight at the place that each target has in its own block.
    totals, picks = anchors.new_empty(2, math.ceil(head.vocab_size / width), len(targets))
    blocks = matmul_blocks(hidden, head.weight, -anchors)
    for total, pick, block in zip(totals, picks.unsqueeze(2), blocks, strict=True):
        # Scaling the hidden states instead would spare a pass, but add an error that grows with the logits.
        weights = block.mul_(head.scale * LOG2_E).exp2_()
        torch.sum(weights, 1, out=total)
        torch.gather(weights, 1, places if block.shape[1] == width else places % block.shape[1], out=pick)

    # The anchor is rounded differently from the block, so this is only near 1. Being a term of the sum, it
    # keeps the probability at or below 1.
    target_weight = picks.gather(0, (columns // width).unsqueeze(0)).squeeze(0)
    probability = target_weight / totals.sum(0)
    sound = (columns == targets) & (target_weight > 0.5) & (probability > LEAST_PROBABILITY)
    return probability.log_().masked_fill_(~sound, math.nan)
