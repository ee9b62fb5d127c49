"""Quantized safetensors checkpoints, read as dense weights."""

from typing import Any

from ppl.checkpoints.locating import Checkpoint
from ppl.model.formats.awq import read_awq
from ppl.model.formats.gptq import read_gptq
from ppl.model.formats.mlx import read_mlx
from ppl.model.weights import SavedWeights


def read_quantized(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    """The checkpoint's weights, if its format is read here. That format's settings are then taken out of `config`."""
    # MLX goes first, since its config may still name the format that it was converted from.
    for read in (read_mlx, read_gptq, read_awq):
        if (saved := read(checkpoint, config, quantize_activations)) is not None:
            return saved
    return None
