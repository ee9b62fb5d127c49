"""Quantized safetensors checkpoints, read as dense weights."""

from typing import Any

from ppl.checkpoints.locating import Checkpoint
from ppl.model.weights import SavedWeights


def read_quantized(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    """The checkpoint's weights, if its format is read here. That format's settings are then taken out of `config`."""
    return None
