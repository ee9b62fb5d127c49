"""Quantized safetensors checkpoints, read as dense weights."""

from typing import Any

from ppl.checkpoints.locating import Checkpoint
from ppl.model.formats.awq import read_awq
from ppl.model.formats.compressed import read_compressed_tensors
from ppl.model.formats.fp8 import read_fp8
from ppl.model.formats.gptq import read_gptq
from ppl.model.formats.mlx import read_mlx
from ppl.model.formats.modelopt import read_modelopt
from ppl.model.formats.mxfp4 import read_mxfp4
from ppl.model.weights import SavedWeights

# Each returns None for a checkpoint in another format. MLX comes first, since its config may still name the format
# that it was converted from. Those that look for a file of their own come last.
_READERS = (
    read_mlx,
    read_compressed_tensors,
    read_fp8,
    read_mxfp4,
    read_gptq,
    read_awq,
    read_modelopt,
)


def read_quantized(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    """The checkpoint's weights, if its format is read here. That format's settings are then taken out of `config`."""
    for read in _READERS:
        if (weights := read(checkpoint, config, quantize_activations)) is not None:
            return weights
    return None
