"""The perplexity of probabilities that the caller already has."""

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from ppl.core.intervals import BLOCK_BYTES, BYTES_PER_ID, BlockSums
from ppl.core.signature import DIGEST_CHARACTERS, Signature
from ppl.errors import PplError
from ppl.results.corpus import Result


def from_probabilities(probabilities: Iterable[float]) -> Result:
    """The perplexity of a model that gave these probabilities to the true tokens."""
    try:
        listed = probabilities.tolist() if hasattr(probabilities, "tolist") else list(probabilities)
        values = np.array(listed, dtype=np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise PplError(f"Probabilities must be a sequence of numbers: {error}.") from error
    if not len(values):
        raise PplError("There is nothing to score: give at least one probability.")
    outside = np.flatnonzero(~((values >= 0) & (values <= 1)))
    if len(outside):
        raise PplError(
            f"Probability {outside[0]} is {values[outside[0]]}, which is not between 0 and 1. "
            "Give probabilities, not logits or log-probabilities."
        )
    with np.errstate(divide="ignore"):
        nll = np.abs(np.log(values))
    blocks = BlockSums()
    blocks.add(np.arange(len(nll)) * BYTES_PER_ID // BLOCK_BYTES, nll, np.ones_like(nll), np.zeros_like(nll))
    signature = Signature("probabilities", text=hashlib.sha256(values.data).hexdigest()[:DIGEST_CHARACTERS])
    return Result(math.fsum(nll), len(nll), str(signature), blocks.interval())
