"""GPTQ checkpoints, as GPTQModel, AutoGPTQ and auto-round write them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl.checkpoints.locating import Checkpoint
from ppl.checkpoints.tensors import FileTensor
from ppl.model.formats.bits import unpack
from ppl.model.formats.integers import PackedLayers, dequantize, find_settings
from ppl.model.weights import SavedWeight, SavedWeights

# For each layout that is read, whether it stores its zero points less one.
_LOWERS_ZEROS = {
    "gptq": True,
    "gptq_v2": False,
    "auto_round:auto_gptq": True,
    "auto_round:gptq": True,
    "auto_round": False,
    "auto_round:gptqmodel": False,
}


def read_gptq(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    settings = find_settings(checkpoint, config, "quantize_config.json")
    method = settings.get("quant_method", "gptq" if {"bits", "group_size"} <= set(settings) else None)
    if method == "gptq":
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    elif method == "auto-round" and "awq" not in settings.get("packing_format", ""):
        layout = settings.get("packing_format", "unnamed")
    else:
        return None
    layers = PackedLayers(checkpoint, "GPTQ", settings)
    layout = "marlin" if settings.get("is_marlin_format") else layout.lower()
    if layout not in _LOWERS_ZEROS:
        raise layers.refusal(f"the {layout} layout")
    return layers.read(config, quantize_activations, partial(_read_layer, layers, _LOWERS_ZEROS[layout]))


def _read_layer(
    layers: PackedLayers,
    lowers_zeros: bool,
    qweight: FileTensor,
    qzeros: FileTensor,
    scales: FileTensor,
    g_idx: FileTensor | None = None,
) -> tuple[SavedWeight, int]:
    # The shapes give the bits, so the patterns that set them for single layers need no matching.
    (groups, rows), word = scales.shape, 8 * qweight.dtype.itemsize
    bits = qweight.shape[0] * word // g_idx.shape[0] if g_idx else qzeros.shape[1] * word // rows
    if bits not in (2, 3, 4, 8) or (bits == 3 and word != 32):
        raise layers.refusal(f"{bits} bits packed in words of {word}")
    if g_idx is None and layers.settings.get("desc_act"):
        raise layers.refusal("desc_act but no g_idx")
    shape = (rows, g_idx.shape[0] if g_idx else qweight.shape[0] * word // bits)
    size = 0 if g_idx else layers.group_size(shape[1], groups)
    parts = [qweight, qzeros, scales, g_idx] if g_idx else [qweight, qzeros, scales]
    return SavedWeight(shape, parts, partial(_decode, shape, bits, lowers_zeros, size)), bits


def _decode(
    shape: tuple[int, int],
    bits: int,
    lowers_zeros: bool,
    size: int,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
) -> Tensor:
    groups = size if g_idx is None else _as_size(g_idx)
    zeros = _raised_zeros(qzeros, bits) if lowers_zeros else unpack(qzeros, bits)

    def decode_rows(words: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        return dequantize(unpack(words, bits)[:, : shape[1]], zeros, scales, groups)

    # The file has a column for each row. Transposed while they are packed, the rows decode a few at a time.
    parts = [part.T.contiguous() for part in (qweight, zeros[:, : shape[0]], scales)]
    return SavedWeight(shape, parts, decode_rows, row_parts=3).read(qweight.device)


def _as_size(g_idx: Tensor) -> Tensor | int:
    """The size of the groups if they lie in order, since those decode faster."""
    size = max(1, int((g_idx == 0).sum()))
    return size if bool((g_idx == torch.arange(len(g_idx), device=g_idx.device) // size).all()) else g_idx


def _raised_zeros(qzeros: Tensor, bits: int) -> Tensor:
    if bits == 3:
        return (unpack(qzeros, bits) + 1) & 7
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    return unpack(qzeros + sum(1 << start for start in range(0, 8 * qzeros.itemsize, bits)), bits)
