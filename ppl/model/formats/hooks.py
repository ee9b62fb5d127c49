"""Put a checkpoint's quantizers and rotations into a loaded model."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.integrations.moe import _grouped_linear

from ppl.model.converter import targets_in
from ppl.model.formats.activations import Quantizer, Step
from ppl.model.overrides import TorchOverride, replaced
from ppl.model.weights import SavedWeight

# What attention layers call their KV cache, by version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "layer_past")
_EXPERT = re.compile(r"\.\d+\.(\w+)\.weight$")


@dataclass
class Hooks:
    """The steps around each layer, by the name of its weight on disk."""

    inputs: dict[str, list[Step]] = field(default_factory=lambda: defaultdict(list))
    outputs: dict[str, list[Step]] = field(default_factory=lambda: defaultdict(list))
    # The quantizers of keys and of values, by a weight of their attention layer. Empty if scales are missing.
    caches: dict[str, list[Step]] = field(default_factory=dict)

    def attach(
        self, weights: Mapping[str, SavedWeight], refuse: Callable[[str], NoReturn], model: nn.Module
    ) -> None:
        if not (self.inputs or self.outputs or self.caches):
            return
        # A tower or a draft head that the model lacks has no target.
        targets = targets_in(model, weights)
        experts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key, target in targets.items():
            path, _, name = target.rpartition(".")
            if key in self.caches:
                if not self.caches[key]:
                    refuse(f"it lacks the scales of the KV cache beside {key}")
                attention = model.get_submodule(path.rpartition(".")[0])
                names = [it for it in _CACHE_NAMES if it in inspect.signature(attention.forward).parameters]
                if not names:
                    refuse(f"the KV cache of {type(attention).__name__} cannot be quantized")
                of_keys, of_values = _adopt(attention, self.caches[key])
                hook = partial(_swap_cache, names[0], of_keys, of_values)
                attention.register_forward_pre_hook(hook, with_kwargs=True)
            if name != "weight" and name.endswith("_proj"):
                experts[path][name].append(key)
            elif key in self.inputs or key in self.outputs:
                if model.get_parameter(target).shape != weights[key].shape:
                    refuse(f"transformers splits or joins {key}, so its activations cannot be quantized")
                layer = model.get_submodule(path)
                for step in _adopt(layer, self.inputs.get(key, [])):
                    layer.register_forward_pre_hook(partial(_before, step))
                for step in _adopt(layer, self.outputs.get(key, [])):
                    layer.register_forward_hook(partial(_after, step))
        for path, keys in experts.items():
            if any(key in self.inputs or key in self.outputs for each in keys.values() for key in each):
                self._attach_to_experts(model.get_submodule(path), keys, refuse)

    def _attach_to_experts(
        self, experts: Any, keys: Mapping[str, list[str]], refuse: Callable[[str], NoReturn]
    ) -> None:
        run = _run_llama4_experts if type(experts).__name__ == "Llama4TextExperts" else _run_experts
        if run is _run_experts and not hasattr(experts, "is_transposed"):
            refuse(f"activations cannot be quantized inside {type(experts).__name__}")
        quantizers = {}
        for name, sources in keys.items():
            # The keys are in the experts' order, and a gate's name comes before that of its up projection.
            halves: dict[str, list[list[Step]]] = defaultdict(list)
            for key in sources:
                halves[match[1] if (match := _EXPERT.search(key)) else ""].append(self.inputs.get(key, []))
            stacks = [_stack(half, experts.num_experts) for half in halves.values()]
            if None in stacks or any(key in self.outputs for key in sources):
                refuse(f"the activations of {sources[0]} and the other experts are not all quantized alike")
            different = {stack.digest: stack for stack in stacks if stack}
            quantizers[name] = _adopt(experts, list(different.values()))
        # accelerate wraps the forward of a layer that it places.
        forward = "_old_forward" if hasattr(experts, "_old_forward") else "forward"
        setattr(experts, forward, partial(run, experts, quantizers))


def _stack(experts: Sequence[list[Step]], count: int) -> Step | None:
    """One quantizer with a row of each tensor for each expert. None if they differ in more than their scales."""
    kinds = {repr([(step, sorted(step.tensors)) for step in steps]) for steps in experts}
    if len(kinds) > 1 or len(experts[0]) != 1 or not isinstance(first := experts[0][0], Quantizer):
        return None
    if len(experts) == 1:
        # They were saved fused, with one scale for all or one for each.
        return first.map(lambda tensor: tensor.reshape(-1, 1).expand(count, 1))
    rows = {name: [step.tensors[name].flatten() for (step,) in experts] for name in first.tensors}
    return replace(first, tensors={name: torch.stack(each) for name, each in rows.items()})


def _adopt(module: nn.Module, steps: Sequence[Step]) -> list[Step]:
    """The steps on the module's device. A run's fingerprint finds their digests on the module, by this name."""
    vars(module).setdefault("quantizer_digests", []).extend(step.digest for step in steps)
    if any(isinstance(step, Quantizer) for step in steps):
        vars(module)["rounds_activations"] = True
    device = next(module.parameters()).device
    return [step if device.type == "meta" else step.on(device) for step in steps]


def _before(step: Step, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return step(arguments[0]), *arguments[1:]


def _after(step: Step, _: nn.Module, __: object, output: Tensor) -> Tensor:
    return step(output)


def _run_experts(
    experts: Any, quantizers: Mapping[str, list[Step]], *arguments: Any, **keywords: Any
) -> Tensor:
    """transformers' grouped forward, with the input of each matmul quantized by the scales of each row's expert."""

    def linear(rows: Tensor, weight: Tensor, offs: Tensor, **settings: Any) -> Tensor:
        (steps,) = (steps for name, steps in quantizers.items() if getattr(experts, name) is weight)
        numbers = torch.arange(len(rows), device=rows.device, dtype=offs.dtype)
        owners = torch.searchsorted(offs, numbers, right=True).clamp_max(len(offs) - 1)
        inputs = (step.map(lambda it: it.to(rows.device, non_blocking=True)[owners])(rows) for step in steps)
        gate, *up = (_grouped_linear(each, weight, offs, **settings) for each in inputs)
        # Only a gate and an up projection with different scales take two matmuls.
        return torch.cat([gate.chunk(2, -1)[0], up[0].chunk(2, -1)[1]], -1) if up else gate

    with replaced(moe, "_grouped_linear", linear):
        return moe.grouped_mm_experts_forward(experts, *arguments, **keywords)


def _run_llama4_experts(experts: Any, quantizers: Mapping[str, list[Step]], states: Tensor) -> Tensor:
    """Llama 4's own forward, which gives each expert a matrix of all the tokens."""

    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        ((step,),) = (steps for name, steps in quantizers.items() if getattr(experts, name) is weight)
        return step.map(lambda tensor: tensor[:, None])(rows) @ weight

    with TorchOverride(torch.bmm, multiply):
        return type(experts).forward(experts, states)


@dataclass(frozen=True)
class _QuantizingCache:
    """Stands in for the KV cache, or for the lack of one, during one call of an attention layer."""

    cache: Any
    quantize_keys: Step
    quantize_values: Step

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **keywords: Any) -> Any:
        states = self.quantize_keys(keys), self.quantize_values(values)
        return states if self.cache is None else self.cache.update(*states, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


def _swap_cache(default: str, keys: Step, values: Step, _: nn.Module, arguments: Any, keywords: Any) -> Any:
    name = next((name for name in _CACHE_NAMES if name in keywords), default)
    return arguments, keywords | {name: _QuantizingCache(keywords.get(name), keys, values)}
