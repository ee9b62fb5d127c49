"""Checkpoints in the compressed-tensors format, as llmcompressor writes them."""

import math
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from ppl.checkpoints.locating import Checkpoint
from ppl.model.converter import SIDE_PART
from ppl.model.formats.activations import Quantizer, Rotation
from ppl.model.formats.contents import Contents, weight_name
from ppl.model.formats.expert_names import has_numbered_experts, numbered_name, stacked_name, unstack_experts
from ppl.model.formats.numbers import FP4, FP8, NumberType
from ppl.model.formats.scaled import Layout
from ppl.model.formats.settings import declared_settings
from ppl.model.weights import SavedWeights

Settings = dict[str, Any]

_FORMATS = re.compile(r"dense|mixed-precision|(int|float|naive|mxfp8|(nvfp4-|mxfp4-)?pack)-quantized")
_EMBEDDING = re.compile(r"(embed\w*|wte|wpe|embeddings?)$")


def read_compressed_tensors(
    checkpoint: Checkpoint, config: Any, quantize_activations: bool
) -> SavedWeights | None:
    settings = declared_settings(config)
    if settings.get("quant_method") not in ("compressed-tensors", "compressed_tensors", "sparseml"):
        return None
    contents = Contents(checkpoint, "compressed-tensors", quantize_activations)
    contents.unused = unstack_experts(contents.unused)
    groups = list((settings.get("config_groups") or {}).values())
    _check_declarations(contents, settings, groups)
    groups = [group for group in groups if group.get("weights")]
    for layer, _ in contents.layers("weight_scale"):
        _add_layer(contents, layer, _group_of(contents, layer[:-1], groups))
    if groups and not contents.weights:
        contents.refuse("none of its weights has a scale")
    if quantize_activations and (of_cache := settings.get("kv_cache_scheme")):
        for layer, key in contents.attention_layers():
            # A draft head's layer may have no scales. That is refused only if the model has the layer.
            if not of_cache.get("dynamic") and f"{layer}k_scale" not in contents.unused:
                contents.hooks.caches[key] = []
                continue
            contents.add_cache(key, *(_quantizer(contents, layer + it, of_cache) for it in "kv"))
    for name, scheme in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
        _add_rotations(contents, name, scheme)
    if has_numbered_experts(config):
        contents.rename(numbered_name)
    return contents.finish(config)


def _check_declarations(contents: Contents, settings: Settings, groups: list[Any]) -> None:
    if not all(isinstance(group, dict) for group in groups):
        contents.refuse("its config names a preset in place of its settings")
    # Sparse weights in the format "dense" hold their zeros.
    for part in (settings, settings.get("sparsity_config") or {}, *groups):
        if not _FORMATS.fullmatch(part.get("format") or "dense"):
            contents.refuse(f'its format "{part["format"]}" cannot be read')
    if settings.get("moe_sparsity_config"):
        contents.refuse("its experts are pruned by moe_sparsity_config, which cannot be applied")
    for group in groups:
        is_active = group.get("input_activations") or group.get("output_activations")
        if contents.quantize_activations and is_active and not group.get("weights"):
            contents.refuse_activations(
                f"the activations of {group['targets']} are quantized without any weight"
            )


def _matches(name: str, targets: Iterable[str]) -> list[str]:
    """The targets that match a layer, in the library's order of choice: its name, patterns, and then its class."""
    by_name = [it for it in targets if (re.match(it[3:], name) if it.startswith("re:") else it == name)]
    kind = "Embedding" if _EMBEDDING.search(name) and not name.endswith("embed_out") else "Linear"
    return sorted(by_name, key=lambda it: (it.startswith("re:"), it)) + [it for it in targets if it == kind]


def _group_of(contents: Contents, name: str, groups: list[Settings]) -> Settings:
    """The settings of a layer that has a scale. A layer under `ignore` has none."""
    by_target = {target: group for group in groups for target in group["targets"]}
    if stacked_name(name) in by_target:
        return by_target[stacked_name(name)]
    if matches := _matches(name, by_target):
        return by_target[matches[0]]
    # Targets are names in memory, and transformers may save a layer under another.
    if len(groups) != 1:
        contents.refuse(f"{name} has a scale, and is in none of its config groups")
    return groups[0]


def _numbers(settings: Settings) -> NumberType | None:
    kind, bits = settings.get("type", "int"), settings.get("num_bits", 8)
    return (
        NumberType.integer(bits)
        if kind == "int" and bits <= 8
        else {"float8": FP8, "float4": FP4}.get(f"{kind}{bits}")
    )


def _add_layer(contents: Contents, layer: str, group: Settings) -> None:
    settings, key = group["weights"], weight_name(layer)
    if (numbers := _numbers(settings)) is None:
        contents.refuse(f"{key} is of the type {settings.get('type')} in {settings.get('num_bits')} bits")
    values = contents.unused.pop(f"{layer}weight_packed", None) or contents.take(key)
    scale, saved_shape = (
        contents.take(f"{layer}weight_scale"),
        contents.unused.pop(f"{layer}weight_shape", None),
    )
    if len(values.shape) != 2:
        contents.refuse(f"{key} is no matrix")
    rows, columns = values.shape
    if values.dtype is torch.int32:
        columns = int(saved_shape[...].flatten()[-1]) if saved_shape else columns * 32 // numbers.bits
        if values.shape[-1] != math.ceil(columns * numbers.bits / 32):
            contents.refuse(f"{key} has gaps between its {numbers.bits}-bit integers")
    elif values.dtype is torch.uint8:
        columns *= 2
    blocks = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "block": settings.get("block_structure"),
    }
    height, width = blocks.get(settings.get("strategy")) or (1, settings.get("group_size") or columns)
    zero, divisor, order = (
        contents.unused.pop(f"{layer}weight_{name}", None) for name in ("zero_point", "global_scale", "g_idx")
    )
    if zero is None and not settings.get("symmetric", True):
        contents.refuse(f"it lacks {layer}weight_zero_point")
    if divisor is None and settings.get("strategy") == "tensor_group":
        contents.refuse(f"it lacks {layer}weight_global_scale")
    parts = {"packed_zero" if zero and zero.dtype is torch.int32 else "zero": zero, "divisor": divisor}
    # An order that was never set is all -1.
    parts["column_groups"] = order if order and order[:1].item() >= 0 else None
    family = "NV" if divisor and numbers is FP4 else "MX" if scale.dtype is torch.uint8 else ""
    inputs, outputs = (
        _quantizer(contents, layer + side, declared)
        if contents.quantize_activations and (declared := group.get(f"{side}_activations"))
        else None
        for side in ("input", "output")
    )
    layout = Layout(numbers, (rows, columns), (height, width))
    contents.add(layer, family + numbers.name, layout, inputs, values=values, scale=scale, **parts)
    if outputs:
        contents.hooks.outputs[key].append(outputs)


def _quantizer(contents: Contents, start: str, settings: Settings) -> Quantizer:
    """The quantizer whose tensors' names have this start, such as "lm_head.input"."""
    numbers, strategy, dynamic = _numbers(settings), settings.get("strategy"), settings.get("dynamic")
    group = settings.get("group_size") if strategy in ("group", "tensor_group") else None
    scale_type, is_symmetric = str(settings.get("scale_dtype")), settings.get("symmetric", True)
    if numbers and not dynamic and strategy in ("tensor", "attn_head"):
        tensors = {"scale": contents.read_scale(f"{start}_scale")}
        zero = contents.read_scale(f"{start}_zero_point", default=0.0 if is_symmetric else None)
        return Quantizer(numbers, "static", tensors=tensors if is_symmetric else tensors | {"zero": zero})
    if numbers and dynamic and strategy == "tensor_group":
        return Quantizer(
            numbers, "fp8", group, tensors={"divisor": contents.read_scale(f"{start}_global_scale")}
        )
    if numbers and dynamic and strategy in ("token", "group"):
        if scale_type.endswith("uint8"):
            return Quantizer(numbers, "mx", group)
        if "float8" not in scale_type:
            return Quantizer(numbers, "largest" if is_symmetric else "range", group)
    if dynamic and strategy == "tensor":
        contents.refuse_activations(f"{start} has one dynamic scale, so a score would depend on the batch")
    contents.refuse_activations(f"{start} is quantized in a way that cannot be applied ({settings})")


def _add_rotations(contents: Contents, name: str, scheme: Settings) -> None:
    """Add the rotations that run with the model. Those of weights were made before the weights were saved."""
    # Layers share a matrix of each size, which is saved under one of them or under all.
    saved = [
        contents.take(f"{layer}{suffix}")
        for layer, suffix in contents.layers(rf"{re.escape(name)}_\w+put\.weight")
    ]
    matrices = {matrix.shape[0]: matrix for matrix in saved}

    @cache
    def rotation(size: int, is_inverse: bool) -> Rotation:
        if size not in matrices:
            contents.refuse(f'it lacks the matrix of size {size} for its transform "{name}"')
        matrix = matrices[size][...].float() / math.sqrt(size)
        return Rotation(tensors={"matrix": matrix.T.contiguous() if is_inverse else matrix})

    for use in scheme["apply"]:
        if (place := use["location"]) in ("weight_input", "weight_output"):
            continue
        is_plain = scheme["type"] in ("hadamard", "random-hadamard") and not scheme.get("randomize")
        if place not in ("input", "output") or not is_plain or scheme.get("requires_grad"):
            contents.refuse(f'its {scheme["type"]} transform "{name}" at {place} cannot be applied')
        shapes = {
            key: it.shape for key, it in (contents.weights | contents.unused).items() if len(it.shape) == 2
        }
        layers = [key.removesuffix(".weight") for key in shapes if key.endswith(".weight")]
        layers = [
            it for it in layers if _matches(it, use["targets"]) and not _matches(it, use.get("ignore") or ())
        ]
        keys = [f"{layer}.weight" for layer in layers if not SIDE_PART.search(layer)]
        # A name does not tell whether a router or a head was a Linear layer that the tool rotated.
        unclear = [key for key in keys if key not in contents.weights and not key.endswith("_proj.weight")]
        if not keys or unclear or any(".experts." in key for key in keys):
            contents.refuse(f'its transform "{name}" cannot be applied to {(unclear or use["targets"])[0]}')
        for key in keys:
            step = rotation(scheme.get("head_dim") or shapes[key][place == "input"], bool(use.get("inverse")))
            if place == "input":
                contents.hooks.inputs[key].insert(0, step)
            else:
                contents.hooks.outputs[key].append(step)
        contents.notes.add("Hadamard rotations")
