"""The account of a quantized checkpoint's tensors. Each is put to use, or the checkpoint is refused."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ppl.checkpoints.locating import Checkpoint
from ppl.checkpoints.tensors import FileTensor
from ppl.errors import PplError, option
from ppl.model.converter import SIDE_PART
from ppl.model.formats.activations import Quantizer
from ppl.model.formats.hooks import Hooks
from ppl.model.formats.numbers import FP8
from ppl.model.formats.scaled import Layout
from ppl.model.formats.settings import make_plain
from ppl.model.weights import SavedWeight, SavedWeights

_OF_ACTIVATIONS = re.compile(
    r"(\.|_proj_)((input|output|activation|act|kv|[qkv]|prob)_(global_scale|scale|scale_ub|zero_point)|[kv]_proj\.[kv]_bias)$"
)
_KEY_PROJECTION = re.compile(r"(.*\.)(k_proj|qkv_proj|kv_a_proj_with_mqa)\.weight")


class Contents:
    """A checkpoint's unused tensors, and the weights and hooks made from the others.

    A layer is named by the start of its tensors' names, such as "lm_head." or "experts.down_proj_".
    """

    def __init__(self, checkpoint: Checkpoint, format: str, quantize_activations: bool) -> None:
        self._opening = f'"{checkpoint.name}" is quantized with {format}, but'
        self.quantize_activations = quantize_activations
        self.unused = checkpoint.read_tensors()
        self.weights: dict[str, SavedWeight] = {}
        self.hooks = Hooks()
        self._layers: set[str] = set()
        self._schemes: set[str] = set()
        self.notes: set[str] = set()
        if not self.unused:
            self.refuse("it has no safetensors files")

    def refuse(self, reason: str) -> NoReturn:
        raise PplError(
            f"{self._opening} {reason}. Load it with the library that saved it, and pass the model live."
        )

    def refuse_activations(self, reason: str) -> NoReturn:
        raise PplError(
            f"{self._opening} {reason}. {option('quantize_activations', False)} scores its weights alone."
        )

    def layers(self, *suffixes: str) -> Iterator[tuple[str, str]]:
        """Each layer that has a tensor with one of these suffixes, and that suffix."""
        pattern = re.compile(rf"(.*(?:\.|_proj_))({'|'.join(suffixes)})")
        return ((match[1], match[2]) for name in list(self.unused) if (match := pattern.fullmatch(name)))

    def take(self, name: str) -> FileTensor:
        if name not in self.unused:
            self.refuse(f"it lacks {name}")
        return self.unused.pop(name)

    def read_scale(self, *names: str, default: float | None = None) -> Tensor:
        """The first of these tensors that it has, for a quantizer of activations."""
        for name in names:
            if name in self.unused:
                return torch.atleast_1d(self.unused.pop(name)[...].float())
        if default is None:
            self.refuse_activations(f"it lacks {names[0]}")
        return torch.full((1,), default)

    def add(
        self, layer: str, name: str, layout: Layout, inputs: Quantizer | None, **parts: FileTensor | None
    ) -> None:
        """Add a layer's weight and the quantizer of its inputs. `name` is its format's, such as "NVFP4"."""
        key = weight_name(layer)
        try:
            self.weights[key] = layout.weight(**parts)
        except ValueError as error:
            self.refuse(f"{key} cannot be decoded: {error}")
        self._layers.add(layer)
        if inputs is not None:
            self.hooks.inputs[key].append(inputs)
        if not SIDE_PART.search(layer):
            self._schemes.add(f"{name} W{layout.numbers.bits}A{inputs.numbers.bits if inputs else 16}")

    def attention_layers(self) -> Iterator[tuple[str, str]]:
        """The language model's attention layers, each with the name of a weight in it."""
        found = filter(None, map(_KEY_PROJECTION.fullmatch, [*self.weights, *self.unused]))
        layers = {match[1]: match[0] for match in found if not SIDE_PART.search(match[0])}
        if not layers:
            self.refuse_activations("its KV cache is quantized, and its attention is of an unknown kind")
        return iter(layers.items())

    def add_cache(self, key: str, keys: Quantizer, values: Quantizer) -> None:
        self.hooks.caches[key] = [keys, values]
        self.notes.add(f"{keys.numbers.name} KV cache")

    def add_fp8_cache(self, is_declared: bool) -> None:
        """Quantize the KV cache if that is declared or its scales are saved. As in vLLM, a missing scale is 1."""
        if not self.quantize_activations or not (is_declared or any(self.layers("k_scale", "kv_scale"))):
            return
        static = Quantizer(FP8, "static")
        for layer, key in self.attention_layers():
            both = self.read_scale(f"{layer}kv_scale", default=1.0).item()
            scales = (
                self.read_scale(f"{layer}{it}_scale", f"{layer}{it}_proj.{it}_scale", default=both)
                for it in "kv"
            )
            self.add_cache(key, *(replace(static, tensors={"scale": scale}) for scale in scales))

    def rename(self, new_name: Callable[[str], str]) -> None:
        tables: list[dict[str, Any]] = [self.unused, self.weights, self.hooks.inputs, self.hooks.outputs]
        for table in tables:
            table.update({new_name(name): table.pop(name) for name in list(table)})
        self._layers = set(map(new_name, self._layers))

    def finish(self, config: Any) -> SavedWeights:
        """The weights, once no tensor is left that would change the score. The settings are taken out of `config`."""
        for name, tensor in self.unused.items():
            layer, dot, last = name.rpartition(".")
            if _OF_ACTIVATIONS.search(name):
                if self.quantize_activations and not SIDE_PART.search(name):
                    self.refuse_activations(
                        f"{name} belongs to no quantization of activations that can be applied"
                    )
            elif last != "bias" and layer + dot in self._layers:
                self.refuse(f"{name} has no known meaning")
            elif (
                tensor.dtype.itemsize == 1
                and last.endswith(("weight", "_proj"))
                and not SIDE_PART.search(name)
            ):
                self.refuse(f"{name} has no scale of a known kind")
            else:
                self.weights[name] = SavedWeight.dense(tensor)
        make_plain(config, any(layer.endswith("lm_head.") for layer in self._layers))
        applied = ", ".join([*sorted(self._schemes), *sorted(self.notes)])
        prepare = partial(self.hooks.attach, self.weights, self.refuse_activations)
        return SavedWeights(self.weights, applied or None, prepare)


def weight_name(layer: str) -> str:
    return f"{layer}weight" if layer.endswith(".") else layer[:-1]
