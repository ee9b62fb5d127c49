"""MLX checkpoints, as mlx-lm writes them, quantized or not."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ppl.checkpoints.locating import Checkpoint
from ppl.checkpoints.tensors import FileTensor
from ppl.model.formats.bits import describe_widths, unpack
from ppl.model.formats.integers import refusal
from ppl.model.formats.mlx_layout import MODEL_TYPES, keep_language_model, restore_layout
from ppl.model.formats.numbers import unpack_fp4
from ppl.model.formats.settings import make_plain
from ppl.model.weights import SavedWeight, SavedWeights

# Each mode's default bits and group size.
_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}


def read_mlx(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    settings = getattr(config, "quantization", None)
    settings = settings if isinstance(settings, dict) and "group_size" in settings else {}
    tensors = checkpoint.read_tensors()
    if not settings and not _is_written_by_mlx(tensors):
        return None
    refuse = partial(refusal, checkpoint, "MLX")
    if config.model_type not in MODEL_TYPES or getattr(config, "model_file", None):
        raise refuse(f"mlx-lm's own layout of a {config.model_type} model")
    if quantize_activations and getattr(config, "quantize_activations", False):
        raise refuse("quantized activations")
    if not tensors:
        raise refuse("no weights in model.safetensors or its shards")
    if any(name.endswith(".global_scale") for name in tensors):
        raise refuse("a global scale for each expert")
    weights, modes, widths = {}, set(), set()
    for layer in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        own = settings[layer] if isinstance(settings.get(layer), dict) else settings
        if (mode := own.get("mode", "affine")) not in _MODES:
            raise refuse(f"the mode {mode}")
        bits, size = own.get("bits") or _MODES[mode][0], own.get("group_size") or _MODES[mode][1]
        parts = [
            tensors.pop(f"{layer}.{key}")
            for key in ("weight", "scales", "biases")
            if f"{layer}.{key}" in tensors
        ]
        shape = (*parts[0].shape[:-1], parts[0].shape[-1] * 32 // bits)
        if len(parts) != (3 if mode == "affine" else 2) or shape[-1] != parts[1].shape[-1] * size:
            raise refuse(f"tensors for {layer} that do not fit its settings")
        decode = partial(_decode_affine, bits) if mode == "affine" else partial(_decode_floats, mode)
        weights[f"{layer}.weight"] = SavedWeight(shape, parts, decode, row_parts=len(parts))
        modes.add(mode)
        widths.add(bits)
    weights |= {name: SavedWeight.dense(tensor) for name, tensor in tensors.items()}
    weights = restore_layout(config.model_type, keep_language_model(config, weights))
    make_plain(config, "lm_head.weight" in weights)
    label = " ".join(["MLX", *sorted(mode.upper() for mode in modes - {"affine"}), describe_widths(widths)])
    return SavedWeights(weights, label if widths else None)


def _is_written_by_mlx(tensors: Mapping[str, FileTensor]) -> bool:
    if not tensors:
        return False
    with safe_open(next(iter(tensors.values())).path, "pt") as file:
        return (file.metadata() or {}).get("format") == "mlx"


def _decode_affine(bits: int, words: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    values = unpack(words, bits).float().unflatten(-1, (scales.shape[-1], -1))
    return values.mul_(scales[..., None].float()).add_(biases[..., None].float()).flatten(-2)


def _decode_floats(mode: str, words: Tensor, scales: Tensor) -> Tensor:
    values = words.view(torch.float8_e4m3fn).float() if mode == "mxfp8" else unpack_fp4(words)
    factors = scales.view(torch.float8_e4m3fn if mode == "nvfp4" else torch.float8_e8m0fnu).float()
    return values.view(*scales.shape, -1).mul_(factors[..., None]).flatten(-2)
