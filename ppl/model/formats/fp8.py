"""FP8 checkpoints as DeepSeek, Qwen, Mistral, AutoFP8 and FBGEMM write them."""

from typing import Any

from ppl.checkpoints.locating import Checkpoint
from ppl.model.formats.activations import Quantizer
from ppl.model.formats.contents import Contents, weight_name
from ppl.model.formats.numbers import FP4, FP8
from ppl.model.formats.scaled import Layout
from ppl.model.formats.settings import declared_settings
from ppl.model.weights import SavedWeights

_FBGEMM_LIMIT = 1200.0


def read_fp8(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    settings = declared_settings(config)
    if settings.get("quant_method") not in ("fp8", "fbgemm_fp8"):
        return None
    contents = Contents(checkpoint, settings["quant_method"], quantize_activations)
    for layer, suffix in contents.layers("weight_scale_inv", "weight_scale", "scale_inv", "scale"):
        values = contents.unused.get(weight_name(layer))
        # Norms and routers have tensors called "scale" too, and FBGEMM's fused experts have no one layout.
        if suffix == "scale" and (values is None or values.dtype.itemsize > 1 or layer.endswith("_")):
            continue
        values, scale = contents.take(weight_name(layer)), contents.take(layer + suffix)
        if values.dtype.itemsize > 1:
            contents.refuse(f"{weight_name(layer)} has a scale, and is not in FP8")
        *experts, rows, columns = values.shape
        if not values.dtype.is_floating_point:
            if settings.get("expert_dtype", getattr(config, "expert_dtype", None)) != "fp4":
                contents.refuse(f"{weight_name(layer)} holds integers")
            name, layout = "MXFP4", Layout(FP4, (*experts, rows, 2 * columns), (1, 32))
        else:
            by_channel = scale.shape[len(experts) :] in ((rows,), (rows, 1))
            block = settings.get("weight_block_size") or (1 if by_channel else rows, columns)
            name, layout = "FP8", Layout(FP8, values.shape, (block[0], block[1]))
        inputs = _input_quantizer(contents, layer, settings) if quantize_activations else None
        contents.add(layer, name, layout, inputs, values=values, scale=scale)
    if not contents.weights:
        contents.refuse("none of its weights has a scale")
    contents.add_fp8_cache(bool(settings.get("kv_cache_scheme")))
    return contents.finish(config)


def _input_quantizer(contents: Contents, layer: str, settings: dict[str, Any]) -> Quantizer:
    if settings["quant_method"] == "fbgemm_fp8":
        limit = settings.get("activation_scale_ub") or _FBGEMM_LIMIT
        return Quantizer(
            FP8, "largest", limit=contents.read_scale(f"{layer}input_scale_ub", default=limit).item()
        )
    scheme = settings.get("activation_scheme", "dynamic")
    if scheme == "static":
        scale = contents.read_scale(f"{layer}input_scale", f"{layer}activation_scale", f"{layer}act_scale")
        return Quantizer(FP8, "static", tensors={"scale": scale})
    if scheme != "dynamic":
        contents.refuse_activations(f'its activation scheme "{scheme}" is unknown')
    # With no blocks, each token gets a scale, as in vLLM. One for the whole tensor would depend on the batch.
    _, group = settings.get("weight_block_size") or (None, None)
    return Quantizer(FP8, "ue8m0" if settings.get("scale_fmt") == "ue8m0" else "largest", group)
