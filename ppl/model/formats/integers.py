"""What the readers of GPTQ, AWQ and MLX share: settings, refusals, and scales for groups of columns."""

import copy
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from ppl.checkpoints.locating import Checkpoint
from ppl.checkpoints.tensors import FileTensor
from ppl.errors import PplError
from ppl.model.formats.bits import describe_widths
from ppl.model.formats.settings import declared_settings, make_plain
from ppl.model.weights import SavedWeight, SavedWeights

_EMBEDDINGS = ("embed_tokens", "embed_in", "embeddings")
_NOT_APPLIED = ("rotation", "hadamard", "spinquant", "adapter", "static_kv_dtype", "static_attention_dtype")


def refusal(checkpoint: Checkpoint, format_name: str, feature: str) -> PplError:
    return PplError(
        f'"{checkpoint.name}" is in the {format_name} format with {feature}, which cannot be read. '
        "Export it again without that, or load it into a torch model with its own library and pass that live."
    )


def find_settings(checkpoint: Checkpoint, config: Any, file_name: str) -> dict[str, Any]:
    """The settings in the config. Older tools put them in a file, which is sought only beside packed weights."""
    if settings := declared_settings(config):
        return dict(settings)
    is_packed = any(name.endswith(".qweight") for name in checkpoint.read_tensors())
    path = checkpoint.file(file_name) if is_packed else None
    return {} if path is None else json.loads(path.read_bytes())


def dequantize(codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | int) -> Tensor:
    """`groups` is each column's group, or the size of groups that lie in order."""
    values = codes.float()
    if isinstance(groups, int) and values.shape[1] == groups * scales.shape[1]:
        return values.unflatten(1, (-1, groups)).sub_(zeros[..., None]).mul_(scales[..., None]).flatten(1)
    if isinstance(groups, int):
        groups = torch.arange(values.shape[1], device=values.device) // groups
    index = groups.long().expand_as(values)
    return values.sub_(zeros.float().gather(1, index)).mul_(scales.float().gather(1, index))


@dataclass(frozen=True)
class PackedLayers:
    """A checkpoint that stores linear layers as `qweight`, `qzeros` and `scales`, as GPTQ and AWQ do."""

    checkpoint: Checkpoint
    format_name: str
    settings: Mapping[str, Any]

    def refusal(self, feature: str) -> PplError:
        return refusal(self.checkpoint, self.format_name, feature)

    def read(
        self, config: Any, quantize_activations: bool, read_layer: Callable[..., tuple[SavedWeight, int]]
    ) -> SavedWeights:
        """`read_layer` takes a layer's tensors by name, and gives its weight and its bits."""
        self._check_settings(quantize_activations)
        tensors, weights, widths = self.checkpoint.read_tensors(), {}, set()
        layers = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
        if not layers:
            raise self.refusal("no packed weights in model.safetensors or its shards")
        for layer in layers:
            names = [key for key in ("qweight", "qzeros", "scales", "g_idx") if f"{layer}.{key}" in tensors]
            if not {"qzeros", "scales"} <= set(names):
                raise self.refusal(f"no scales or no zero points for {layer}")
            weight, bits = read_layer(**{key: tensors.pop(f"{layer}.{key}") for key in names})
            # An embedding and GPT-2's Conv1D are packed as linear layers, but keep their weights transposed.
            if layer.endswith(_EMBEDDINGS) or (config.model_type == "gpt2" and layer != "lm_head"):
                weight = SavedWeight(weight.shape[::-1], [weight], lambda values: values.T.contiguous())
            weights[f"{layer}.weight"] = weight
            widths.add(bits)
        make_plain(config, any(layer.endswith("lm_head") for layer in layers))
        for name in self._spare_biases(config, tensors, layers):
            del tensors[name]
        dense = {name: SavedWeight.dense(tensor) for name, tensor in tensors.items()}
        return SavedWeights(dense | weights, f"{self.format_name} {describe_widths(widths)}")

    def group_size(self, columns: int, groups: int) -> int:
        """The declared size that gives this many groups. Shapes alone cannot tell, as the last may be short."""
        declared = {each.get("group_size", each.get("q_group_size")) or -1 for each in self._all_settings()}
        sizes = {size for size in declared if size > 0 and math.ceil(columns / size) == groups}
        if groups > 1 and len(sizes) != 1:
            raise self.refusal(
                f"{groups} groups in {columns} columns, against the group size in its settings"
            )
        return sizes.pop() if groups > 1 else columns

    def _all_settings(self) -> list[Mapping[str, Any]]:
        """The model's settings, and those of single layers."""
        by_layer = {**(self.settings.get("dynamic") or {}), **(self.settings.get("extra_config") or {})}
        return [self.settings, *(each for each in by_layer.values() if isinstance(each, dict))]

    def _check_settings(self, quantize_activations: bool) -> None:
        for each in self._all_settings():
            for key, value in each.items():
                if value and key.startswith(_NOT_APPLIED):
                    raise self.refusal(f'the setting "{key}"')
            if quantize_activations and (each.get("activation") or (each.get("act_bits") or 16) < 16):
                raise self.refusal("quantized activations")
            if (each.get("bits") or 4) < 16 and not (each.get("data_type") or "int").startswith("int"):
                raise self.refusal(f"the data type {each['data_type']}")

    def _spare_biases(self, config: Any, tensors: Mapping[str, FileTensor], layers: list[str]) -> list[str]:
        """Older tools save a bias of zeros for every layer, even where the model has none."""
        biases = (f"{layer}.bias" for layer in layers)
        zeros = [name for name in biases if name in tensors and not tensors[name][...].any()]
        if not zeros:
            return []
        is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        with torch.device("meta"):
            twin = (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_config(
                copy.deepcopy(config), trust_remote_code=self.checkpoint.trust_remote_code
            )
        wanted = {tuple(name.split(".")[-3:]) for name in twin.state_dict()}
        return [name for name in zeros if tuple(name.split(".")[-3:]) not in wanted]
