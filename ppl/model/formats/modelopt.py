"""FP8 and NVFP4 checkpoints from NVIDIA's Model Optimizer."""

import json
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ppl.checkpoints.locating import Checkpoint
from ppl.model.formats.activations import Quantizer
from ppl.model.formats.contents import Contents, weight_name
from ppl.model.formats.numbers import FP4, FP8
from ppl.model.formats.scaled import Layout
from ppl.model.formats.settings import declared_settings
from ppl.model.weights import SavedWeights

_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_NVFP4 = ("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4")


def read_modelopt(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    if (settings := _settings(checkpoint, config)) is None:
        return None
    algorithm = settings.get("quant_algo")
    contents = Contents(checkpoint, f"ModelOpt {algorithm or ''}".strip(), quantize_activations)
    for layer, _ in contents.layers("weight_scale"):
        own = settings
        if algorithm == "MIXED_PRECISION":
            # All of a layer's experts may be listed under one name.
            listed, names = (
                settings.get("quantized_layers", {}),
                accumulate(layer[:-1].split("."), "{}.{}".format),
            )
            own = next((listed[name] for name in reversed(list(names)) if name in listed), {})
        _add_layer(contents, layer, own)
    if algorithm and not contents.weights:
        contents.refuse("none of its weights has a scale")
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(cache, dict) and (cache.get("type"), cache.get("num_bits")) == ("float", 8):
        cache = "FP8"
    if quantize_activations and cache not in (None, "FP8"):
        contents.refuse_activations(f"its KV cache is in {cache}, and only FP8 can be applied")
    contents.add_fp8_cache(cache is not None)
    return contents.finish(config)


def _settings(checkpoint: Checkpoint, config: Any) -> dict[str, Any] | None:
    """ModelOpt's settings. Older versions wrote them only to a file of their own."""
    declared = declared_settings(config)
    method = str(declared.get("quant_method") or ("modelopt" if "quant_algo" in declared else ""))
    if declared and not method.startswith("modelopt"):
        return None
    file = checkpoint.optional_file("hf_quant_config.json")
    saved = json.loads(file.read_bytes()) if file else {}
    return declared.get("quantization", declared) | saved.get("quantization", saved) or None


def _add_layer(contents: Contents, layer: str, settings: dict[str, Any]) -> None:
    algorithm, group = settings.get("quant_algo"), settings.get("group_size")
    if algorithm not in (*_FP8, *_NVFP4):
        contents.refuse(f"{layer[:-1]} is in {algorithm}, and only {', '.join((*_FP8, *_NVFP4))} can be read")
    values, scale = contents.take(weight_name(layer)), contents.take(f"{layer}weight_scale")
    if values.dtype.itemsize > 1 or values.dtype.is_floating_point != (algorithm in _FP8):
        contents.refuse(f"{weight_name(layer)} is in {values.dtype}, which is not {algorithm}")
    # Experts that are saved fused have their inputs along the rows.
    is_fused = len(values.shape) == 3
    *experts, rows, columns = (values.shape[0], *values.shape[:0:-1]) if is_fused else values.shape
    if algorithm in _NVFP4:
        name, factor = "NVFP4", contents.take(f"{layer}weight_scale_2")
        layout = Layout(FP4, (*experts, rows, 2 * columns), (1, group or 16), is_fused, is_fused)
    else:
        name, factor = "FP8", None
        blocks = {"FP8": (rows, columns), "FP8_PB_WO": (group or 128, group or 128)}
        layout = Layout(
            FP8, (*experts, rows, columns), blocks.get(algorithm, (1, columns)), is_fused, is_fused
        )
    column_scale = contents.unused.pop(f"{layer}pre_quant_scale", None)
    inputs = _input_quantizer(contents, layer, algorithm, layout) if contents.quantize_activations else None
    if inputs and column_scale:
        inputs = replace(inputs, tensors={**inputs.tensors, "column_scale": column_scale[...].float()})
    contents.add(
        layer, name, layout, inputs, values=values, scale=scale, factor=factor, column_scale=column_scale
    )


def _input_quantizer(contents: Contents, layer: str, algorithm: str, layout: Layout) -> Quantizer | None:
    if algorithm in ("FP8_PB_WO", "W4A16_NVFP4"):
        return None
    if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        return Quantizer(FP8, "largest")
    scale = contents.read_scale(f"{layer}input_scale")
    if algorithm == "FP8":
        return Quantizer(FP8, "static", tensors={"scale": scale})
    return Quantizer(FP4, "fp8", layout.block[1], tensors={"factor": scale})
