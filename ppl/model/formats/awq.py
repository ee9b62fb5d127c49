"""AWQ checkpoints, as AutoAWQ, GPTQModel and auto-round write them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl.checkpoints.locating import Checkpoint
from ppl.checkpoints.tensors import FileTensor
from ppl.model.formats.bits import unpack
from ppl.model.formats.integers import PackedLayers, dequantize, find_settings
from ppl.model.weights import SavedWeight, SavedWeights

# Where each of eight rows lies in a word of the GEMM layout.
_GEMM_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def read_awq(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    settings = find_settings(checkpoint, config, "quant_config.json")
    method = settings.get("quant_method", "awq" if "w_bit" in settings else None)
    if method != "awq" and not (method == "auto-round" and "awq" in settings.get("packing_format", "")):
        return None
    layers = PackedLayers(checkpoint, "AWQ", settings)
    layout = settings.get("checkpoint_format") or settings.get("version") or settings.get("format") or "gemm"
    layout = "llm-awq" if settings.get("backend") == "llm-awq" else layout.lower()
    if layout not in ("gemm", "gemv"):
        raise layers.refusal(f"the {layout} layout")
    saved = layers.read(
        config, quantize_activations, partial(_read_gemm if layout == "gemm" else _read_gemv, layers)
    )
    return replace(saved, by_name=_fold_activation_scales(layers, dict(saved.by_name)))


def _read_gemm(
    layers: PackedLayers, qweight: FileTensor, qzeros: FileTensor, scales: FileTensor
) -> tuple[SavedWeight, int]:
    (groups, rows), columns = scales.shape, qweight.shape[0]
    if qweight.dtype != torch.int32 or qweight.shape[1] * 8 != rows:
        raise layers.refusal("weights that are not 4 bits in words of 32")
    decode = partial(_decode_gemm, layers.group_size(columns, groups))
    return SavedWeight((rows, columns), [qweight, qzeros, scales], decode), 4


def _decode_gemm(size: int, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Tensor:
    shifts = torch.tensor(_GEMM_SHIFTS, dtype=torch.int32, device=qweight.device)[:, None]

    def decode_eights(words: Tensor, zero_words: Tensor, scales: Tensor) -> Tensor:
        codes, zeros = (((each[:, None] >> shifts) & 15).flatten(0, 1) for each in (words, zero_words))
        return dequantize(codes, zeros, scales.flatten(0, 1), size).unflatten(0, (-1, 8))

    # Transposed while they are packed, the rows decode a few at a time, in the eights that share words.
    parts = [qweight.T.contiguous(), qzeros.T.contiguous(), scales.T.contiguous().unflatten(0, (-1, 8))]
    eights = SavedWeight((qweight.shape[1], 8, qweight.shape[0]), parts, decode_eights, row_parts=3)
    return eights.read(qweight.device).flatten(0, 1)


def _read_gemv(
    layers: PackedLayers, qweight: FileTensor, qzeros: FileTensor, scales: FileTensor
) -> tuple[SavedWeight, int]:
    shape = (qweight.shape[0], qweight.shape[1] * 8)
    # Its scales are padded, so their shape cannot tell one layer's group size from another's.
    if layers.settings.get("dynamic"):
        raise layers.refusal("settings for single layers in the gemv layout")
    size = layers.settings.get("group_size") or layers.settings["q_group_size"]
    size = size if size > 0 else shape[1]
    groups = math.ceil(shape[1] / size)

    def decode(words: Tensor, zero_words: Tensor, scales: Tensor) -> Tensor:
        return dequantize(unpack(words, 4), unpack(zero_words, 4)[:, :groups], scales[:, :groups], size)

    return SavedWeight(shape, [qweight, qzeros, scales], decode, row_parts=3), 4


def _fold_activation_scales(layers: PackedLayers, weights: dict[str, SavedWeight]) -> dict[str, SavedWeight]:
    """AutoAWQ divides a GELU's output by scales. Dividing the next layer's columns does the same."""
    for name in [name for name in weights if name.endswith(".scales")]:
        scales, mlp = weights.pop(name), name.rsplit(".", 2)[0]
        fed = [key for key in weights if key.startswith(f"{mlp}.") and weights[key].shape[1:] == scales.shape]
        if len(fed) != 1:
            raise layers.refusal(f"the scales {name}, whose layer is not known")
        weight = weights[fed[0]]
        weights[fed[0]] = SavedWeight(weight.shape, [weight, scales], lambda values, by: values.float() / by)
    return weights
