"""What a saved run remembers of a model, to know it again wherever it is loaded from."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

# These settings say where a model came from or how it is run, and not what it computes.
_INCIDENTAL = {
    "architectures",
    "base_model_name_or_path",
    "dtype",
    "inference_mode",
    "peft_version",
    "revision",
    "transformers_version",
    "use_cache",
}
# What the libraries that quantize call their modules, hooks and settings.
_QUANTIZING = re.compile(r"quant|qtype|qconfig|qscheme|torchao|bitsandbytes", re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+|, device='[^']*'")


# Gives a tensor's values in pieces, for a model whose weights are not all in memory.
_Reader = Callable[[Tensor], Iterable[Tensor]]


def fingerprint(
    model: nn.Module, dtype: str, without_adapter: bool, read: _Reader = lambda tensor: [tensor]
) -> dict[str, Any]:
    return {
        "weights": _weights_digest(model, read),
        "dtype": dtype,
        "without adapter": without_adapter,
        "config": _settings(getattr(model, "config", None)),
        "adapter": _settings(getattr(model, "active_peft_config", None)),
        "adapters in use": _adapters_in_use(model),
        "adapter scales": _adapter_scales(model),
        "quantization": _quantization(model),
    }


def _adapters_in_use(model: nn.Module) -> list[str]:
    """The active adapters' names. The weights do not tell, since a model holds its idle adapters' too."""
    layers = (module for module in model.modules() if vars(module).get("_disable_adapters") is False)
    return sorted({name for layer in layers for name in getattr(layer, "active_adapters", ())})


def _adapter_scales(model: nn.Module) -> list[float]:
    """The LoRA scales. Changing one in a live model changes neither its weights nor its config."""
    layers = (vars(module).get("scaling") for module in model.modules())
    return sorted(
        {float(scale) for scales in layers if isinstance(scales, dict) for scale in scales.values()}
    )


def _quantization(model: nn.Module) -> str | None:
    """A digest of the settings that the weights do not show, such as whether activations are quantized."""
    settings = [
        (name, found) for name, module in model.named_modules() if (found := list(_quantizing_parts(module)))
    ]
    return hashlib.sha256(_ADDRESS.sub("", repr(settings)).encode()).hexdigest() if settings else None


def _quantizing_parts(module: nn.Module) -> Iterator[Any]:
    kind = _full_name(type(module))
    # A model's own layers are as its config says, even those that quantize images into tokens.
    if kind.startswith("transformers.models.") and _QUANTIZING.search(kind):
        return
    if _QUANTIZING.search(kind):
        yield (
            type(module).__name__,
            module.extra_repr(),
            getattr(vars(module).get("state"), "threshold", None),
        )
    # A whole model only keeps a note of how it was loaded, which its config has too.
    attributes = {} if hasattr(module, "save_pretrained") else vars(module)
    for name, value in sorted(attributes.items()):
        if _QUANTIZING.search(name) and value is not None:
            yield name, _described(value)
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    yield from filter(_QUANTIZING.search, map(_full_name, hooks))
    yield from (_described(weight) for weight in module._parameters.values() if _is_wrapper(weight))


def _full_name(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"


def _is_wrapper(tensor: Any) -> bool:
    """Whether it holds quantized values and their scales. A sharded tensor is a wrapper too, but only of a shard."""
    return hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "placements")


def _described(value: Any) -> Any:
    if not _is_wrapper(value):
        return value
    inner, settings = value.__tensor_flatten__()
    parts = (getattr(value, name) for name in inner)
    return type(value).__name__, settings, [_described(part) for part in parts if _is_wrapper(part)]


def _weights_digest(model: nn.Module, read: _Reader) -> str:
    digest = hashlib.sha256()
    for module in model.modules():
        if hasattr(module, "_hf_hook") and next(module.parameters(recurse=False), None) is not None:
            # Brings an offloaded weight in for as long as it is read.
            with align_module_device(module):
                _update(digest, module, read)
        else:
            _update(digest, module, read)
    return digest.hexdigest()


def _update(digest: Any, module: nn.Module, read: _Reader) -> None:
    # Buffers that are not saved are caches, which change as the model runs.
    tensors = module._parameters | {
        name: buffer
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    }
    # torch.ao packs a layer's weights into an object that is no tensor.
    packed = module._weight_bias() if _is_packed(module) else ()  # type: ignore[operator]
    for tensor in (*tensors.values(), *(None if each is None else each.dequantize() for each in packed)):
        for part in () if tensor is None else chain.from_iterable(map(_plain_parts, read(tensor))):
            digest.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())


def _is_packed(module: nn.Module) -> bool:
    return "_packed_params" in vars(module) and hasattr(module, "_weight_bias")


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors in a weight. A quantized one is a wrapper around its values and scales."""
    if hasattr(tensor, "full_tensor"):
        # A sharded weight is gathered, so that every process finds the digest of the whole model.
        yield from _plain_parts(tensor.full_tensor())
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif not tensor.is_meta:
        yield tensor


def _settings(config: Any) -> dict[str, Any]:
    def kept(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value for name, value in settings.items() if name not in _INCIDENTAL and name[:1] != "_"
        }

    settings = config.to_dict() if hasattr(config, "to_dict") else {}
    text = json.dumps(settings, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    return json.loads(text, object_hook=kept, parse_constant=str)
