"""What a saved run remembers of a model, to know it again wherever it is loaded from."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from ppl.model.causal import CausalModel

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


def identity(model: CausalModel) -> dict[str, Any]:
    return {
        "weights": _weights_digest(model.module),
        "dtype": model.dtype,
        "without adapter": model.without_adapter,
        "config": _settings(getattr(model.module, "config", None)),
        "adapter": _settings(getattr(model.module, "active_peft_config", None)),
        "adapters in use": _adapters_in_use(model.module),
    }


def _adapters_in_use(model: nn.Module) -> list[str]:
    """The weights do not tell: a model holds those of its idle adapters too."""
    layers = (module for module in model.modules() if vars(module).get("_disable_adapters") is False)
    return sorted({name for layer in layers for name in getattr(layer, "active_adapters", ())})


def _weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for module in model.modules():
        if hasattr(module, "_hf_hook") and next(module.parameters(recurse=False), None) is not None:
            # Brings an offloaded weight in for as long as it is read.
            with align_module_device(module):
                _update(digest, module)
        else:
            _update(digest, module)
    return digest.hexdigest()


def _update(digest: Any, module: nn.Module) -> None:
    # Buffers that are not saved are caches, which change as the model runs.
    tensors = module._parameters | {
        name: buffer
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    }
    for tensor in tensors.values():
        for part in () if tensor is None else _plain_parts(tensor):
            digest.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """A quantized weight is a wrapper around its values and scales."""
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
