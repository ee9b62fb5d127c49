"""Load a checkpoint's weights into a model, and refuse a model that would not compute what was saved."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
from transformers.quantizers import AutoHfQuantizer

from ppl.checkpoints.locating import Checkpoint
from ppl.core.options import Options, dtype_name
from ppl.core.protocols import DEFAULT_WINDOW
from ppl.errors import PplError, not_causal, option, warn
from ppl.model import live
from ppl.model.adapters import SavedAdapter, check_live_adapters
from ppl.model.batches import default_batch_tokens
from ppl.model.cache import ACTIVATIONS
from ppl.model.converter import Converter, bits_per_weight, loading_through
from ppl.model.engine import Engine
from ppl.model.formats import read_quantized
from ppl.model.formats.settings import inner_configs
from ppl.model.gguf.config import config_of
from ppl.model.gguf.description import Description
from ppl.model.layers import StreamedLayers
from ppl.model.memory import LEAST_SWEEP_TOKENS, Needs, plan_memory, waiting_values
from ppl.model.overrides import KERNEL_SETTINGS, needs_download
from ppl.model.placement import choose_device, loading_keywords, own_memory
from ppl.model.resident import ResidentEngine
from ppl.model.sharding import check_shared_run
from ppl.model.weights import SavedWeight, SavedWeights

# Masks and tables of positions, which older code saved and today's works out.
_DERIVED = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|embed_positions(\.weights)?|"
    r"masked_bias|_mask|_extra_state|(attn|attention)\.bias)$"
)

# The op's blocks, the tokenizer and the libraries' workspaces.
_WORKING_BYTES = 256 << 20

# A call of `from_pretrained`, and the weights that it is to get in place of those that it opens.
_Loader = tuple[Callable[..., Any], SavedWeights | None]


@dataclass(frozen=True)
class Loaded:
    """What is known of a model only while it loads. The model keeps it as `ppl_loaded`."""

    quantization: str | None = None
    bits_per_weight: float | None = None
    # Only for a model whose layers are streamed.
    layers: StreamedLayers | None = None
    sweep_bytes: int = 0


def load_model(checkpoint: Checkpoint, options: Options) -> nn.Module:
    base = checkpoint.adapter_base()
    if base is None and checkpoint.base_model is not None:
        raise PplError(
            f'{option("base_model")} is for an adapter, and "{checkpoint.name}" is none. Leave it out.'
        )
    if base is None:
        return _load_weights(checkpoint, options, "model")
    with checkpoint.explaining_errors("adapter"):
        adapter = SavedAdapter.read(checkpoint)
        model = _load_weights(base, options, "adapter's base model", adapter)
        return adapter.on(model, own_memory(options))


def _load_weights(
    checkpoint: Checkpoint, options: Options, what: str, adapter: SavedAdapter | None = None
) -> nn.Module:
    """Load a model, as the base of `adapter` if there is one. Its layers stay on disk if it does not fit."""
    device = choose_device(options)
    if options.distributed and device.type == "cuda":
        # A quantizer's library may work on the current GPU, which is the first for every process.
        torch.cuda.set_device(device)
    loaded = None

    def load_weights(converter: Converter) -> Any:
        nonlocal loaded
        if converter.has_quantizer:
            if not options.quantize_activations:
                _refuse_own_activations(f'"{checkpoint.name}"', converter.model.config)
            size = checkpoint.weight_bytes()
            plan_memory(
                checkpoint.name, Needs(size, size, 0, "its quantizer's library loads it"), options, device
            )
            return converter.load_as_opened()
        weights = saved.by_name if saved else _dense_weights(checkpoint, converter)
        targets = converter.targets(weights)
        loaded = Loaded(
            saved.quantization if saved else None, bits_per_weight(weights, targets, converter.model)
        )
        # An adapter may read or grow the whole of an embedding table.
        layers = StreamedLayers(converter, weights, targets, by_rows=adapter is None)
        needs = _estimate_needs(converter.model, layers, adapter, options, device)
        if (sweep_bytes := plan_memory(checkpoint.name, needs, options, device)) is not None:
            loaded = replace(loaded, layers=layers, sweep_bytes=sweep_bytes)
            return layers.load_the_rest(device)
        return converter.load_as_opened() if saved is None else converter.load_whole(weights, device)

    with_images = adapter is not None and adapter.is_multimodal
    with checkpoint.explaining_errors(what):
        load, saved = (
            _gguf_loader(checkpoint) if checkpoint.is_gguf else _loader(checkpoint, options, with_images)
        )
        with loading_through(load_weights):
            model, report = load(
                # A 16-bit dtype would round a GGUF file's weights a second time.
                dtype=options.dtype or ("float32" if device.type == "cpu" or checkpoint.is_gguf else "auto"),
                # transformers would swap layers for kernels that it downloads.
                use_kernels=False,
                output_loading_info=True,
                **loading_keywords(options),
            )
    _check_weights(checkpoint.name, model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    model.ppl_loaded = loaded = loaded or _loaded_by_library(model, checkpoint)
    if loaded.layers is not None:
        loaded.layers.install(model)
    if saved is not None:
        saved.prepare(model)
    return model


def _estimate_needs(
    model: nn.Module,
    layers: StreamedLayers,
    adapter: SavedAdapter | None,
    options: Options,
    device: torch.device,
) -> Needs:
    tokens = max(options.batch_tokens or default_batch_tokens(device), options.window or 0)
    width, itemsize = live.hidden_size(model), next(model.parameters()).itemsize
    work = _WORKING_BYTES + tokens * ACTIVATIONS * width * itemsize
    sweep = (
        max(tokens, LEAST_SWEEP_TOKENS) * waiting_values(width, options.window or DEFAULT_WINDOW) * itemsize
    )
    obstacles = {
        "it has no list of layers": not layers.layers,
        f"{option('device_map')} places them": options.device_map is not None,
        "its adapter rewrites their weights": adapter is not None and adapter.rewrites_its_base,
    }
    largest = max((layer.peak_bytes for layer in layers.layers), default=0)
    obstacle = next((clause for clause, holds in obstacles.items() if holds), None)
    return Needs(layers.whole_bytes + work, layers.kept_bytes + largest + work + sweep, sweep, obstacle)


def _dense_weights(checkpoint: Checkpoint, converter: Converter) -> dict[str, SavedWeight]:
    is_pickled = all(isinstance(tensor, torch.Tensor) for tensor in converter.state_dict.values())
    tensors = converter.state_dict if is_pickled else checkpoint.read_tensors()
    return {name: SavedWeight.dense(tensor) for name, tensor in tensors.items()}


def _loader(checkpoint: Checkpoint, options: Options, with_images: bool) -> _Loader:
    source, keywords = checkpoint.locate()
    keywords["trust_remote_code"] = checkpoint.trust_remote_code
    config = AutoConfig.from_pretrained(source, **keywords)
    if (saved := read_quantized(checkpoint, config, options.quantize_activations)) is not None:
        keywords["config"] = config
    elif method := _unknown_quantization(config):
        raise PplError(
            f'"{checkpoint.name}" is quantized with {method}, which this transformers cannot read. '
            "Upgrade transformers, or load the model with the quantizer's own library and pass it live."
        )
    if not checkpoint.trust_remote_code:
        keywords |= _without_downloaded_kernels(config)
    auto_class = _auto_class(checkpoint.name, config, with_images)
    # A model saved for tracing has return_dict off, and its own forward then fails.
    config.return_dict = True
    keywords |= {"return_dict": True} if saved is None else {}
    return partial(auto_class.from_pretrained, source, **keywords), saved


def _without_downloaded_kernels(config: Any) -> dict[str, Any]:
    """The keywords that replace each setting of this config for which transformers would download a kernel."""
    keywords: dict[str, Any] = {}
    for part in inner_configs(config):
        for name in KERNEL_SETTINGS:
            if needs_download(name, getattr(part, f"_{name}", None)):
                keywords[name] = None
    return keywords


def _gguf_loader(checkpoint: Checkpoint) -> _Loader:
    file = Description(checkpoint.read_gguf())
    # It imports gguf, which is an extra.
    from ppl.model.gguf.weights import weights_of

    config = config_of(file)
    weights = weights_of(file, config)
    file.refuse_the_rest()
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    saved = SavedWeights(weights, file.file.quantization)
    return partial(model_class.from_pretrained, None, config=config, state_dict={}), saved


def _auto_class(name: str, config: Any, with_images: bool) -> Any:
    if not getattr(config, "is_encoder_decoder", False):
        has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        is_causal_lm = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if has_own_code or (is_causal_lm and not (is_multimodal and with_images)):
            return AutoModelForCausalLM
        if is_multimodal:
            return AutoModelForImageTextToText
    raise not_causal(f'"{name}" is a {config.model_type} model')


def _unknown_quantization(config: Any) -> str | None:
    """A quantization method that transformers does not know. It would read the weights without their scales."""
    for part in inner_configs(config):
        settings = getattr(part, "quantization_config", None)
        if isinstance(settings, dict) and not AutoHfQuantizer.supports_quant_method(settings):
            return str(settings.get("quant_method"))
    return None


def check_live_model(module: nn.Module, options: Options) -> None:
    """Refuse a live model that cannot be scored as it is under these options."""
    check_shared_run(module, options.distributed)
    _refuse_load_options(module, options)
    check_live_adapters(module)
    _refuse_skipped_quantization(module)


def _refuse_skipped_quantization(model: nn.Module) -> None:
    """Refuse a quantized config with plain layers. The quantizer's library would have put in its own."""
    method = _unknown_quantization(getattr(model, "config", None))
    parts = (*model.modules(), *model.parameters())
    if method and all(type(part).__module__.startswith(("torch.nn.", "transformers.")) for part in parts):
        raise PplError(
            f"This model's config says that it is quantized with {method}, but it has only plain layers. "
            "If transformers alone loaded it, its weights lack their scales, so load it with the quantizer's own "
            "library. If you have dequantized it, delete `model.config.quantization_config`."
        )


def _refuse_load_options(module: nn.Module, options: Options) -> None:
    """Refuse options for loading. Ignoring one would label a live model's score with a setting that it lacks."""
    device, dtype = live.placement(module)
    wanted = None if options.device is None else choose_device(options)
    conflicts = {
        "dtype": options.dtype not in (None, dtype_name(dtype)),
        "device": wanted is not None
        and (wanted.type != device.type or wanted.index not in (None, device.index or 0)),
        "device_map": options.device_map is not None,
    }
    if options.base_model is not None:
        raise PplError(
            f"{option('base_model')} is for a saved adapter, and this model is live. Leave it out."
        )
    if not options.quantize_activations:
        _refuse_own_activations("This live model", getattr(module, "config", None))
    for name, conflicting in conflicts.items():
        if conflicting:
            raise PplError(
                f"A live model keeps its own device and dtype ({device}, {dtype_name(dtype)}), so {option(name)} "
                # Not `model.to(dtype)`, which rounds RoPE's frequencies too and so gives another score.
                "cannot apply. Pass the model's name, or load it again with that setting in from_pretrained."
            )


def _refuse_own_activations(subject: str, config: Any) -> None:
    """Refuse to score the weights alone where a quantizer's library may quantize the activations too."""
    for part in inner_configs(config):
        settings = getattr(part, "quantization_config", None)
        if settings and not (getattr(settings, "load_in_4bit", False) or "WeightOnly" in str(settings)):
            raise PplError(
                f"{subject} runs through its quantizer's library, so {option('quantize_activations', False)} "
                "cannot apply. Leave it out."
            )


def _check_weights(name: str, model: nn.Module, missing: list[str], unused: list[str]) -> None:
    """Refuse a checkpoint whose tensors and layers do not match, unless no score can depend on it."""
    if missing:
        raise PplError(
            f'Perplexity needs a causal language model with all its weights, but "{name}" lacks {len(missing)}, '
            f"such as {missing[0]}, and random ones would give a meaningless score. "
            "Use a checkpoint that was saved with its head."
        )
    layers = _layer_names(model)
    unused = [key for key in unused if not _DERIVED.search(key)]
    if skipped := [key for key in unused if not layers.isdisjoint(_enclosing(key))]:
        raise PplError(
            f'"{name}" holds {len(skipped)} tensors that its layers would ignore, such as {skipped[0]}. They may be '
            "a quantizer's scales or an adapter's weights, without which the score would be wrong. Restore the "
            "config that describes them, or load the model with the library that saved it and pass it live."
        )
    if unused:
        warn(
            f'"{name}" holds {len(unused)} weights that its language model does not use, such as {unused[0]}.'
        )


def _layer_names(model: nn.Module) -> set[str]:
    """The blocks of the model, and the layers around them. A vision tower or a draft head lies in none of these."""
    names: set[str] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList):
            names.update(f"{name}.{number}" for number in range(len(module)))
        elif hasattr(module, "weight"):
            names.add(name)
    # A checkpoint may have been saved without the head, or with its language model inside a multimodal one.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return names | {name.removeprefix(prefix) for name in names}


def _enclosing(key: str) -> list[str]:
    parts = [part for part in key.split(".")[:-1] if part != "language_model"]
    spellings = (key.split(".")[:-1], parts)
    return [name for each in spellings for name in accumulate(each, "{}.{}".format)]


def is_streamed(module: nn.Module) -> bool:
    return getattr(module, "ppl_loaded", Loaded()).layers is not None


def engine_of(module: Any, name: str, backend: str, **settings: Any) -> Engine:
    """The engine for a module. `settings` are those of `ResidentEngine`."""
    if not is_streamed(module):
        return ResidentEngine(module, name, backend, **settings)
    # It imports greenlet, which is compiled. A GPU machine without a network may lack that, and can still run the rest.
    from ppl.model.streaming import StreamingEngine

    return StreamingEngine(
        module, name, backend, module.ppl_loaded.layers, module.ppl_loaded.sweep_bytes, **settings
    )


def describe_files(module: Any, checkpoint: Checkpoint, without_adapter: bool) -> dict[str, Any]:
    """The fields of `ModelInfo` that describe a loaded model's files. An adapter's files hold only a few weights."""
    loaded = module.ppl_loaded
    is_adapted = hasattr(module, "active_peft_config") and not without_adapter
    return {
        "model_bytes": checkpoint.weight_bytes() or None,
        "bits_per_weight": None if is_adapted else loaded.bits_per_weight,
        "from_gguf": checkpoint.is_gguf,
        "quantization": loaded.quantization,
    }


def _loaded_by_library(model: Any, checkpoint: Checkpoint) -> Loaded:
    """A quantizer's library packs several weights into an element, so they are counted in a plain twin."""
    quantizer = getattr(model, "hf_quantizer", None)
    method = quantizer and quantizer.quantization_config.quant_method
    size, twin = checkpoint.weight_bytes(), _plain_twin(model)
    bits = None if twin is None else 8 * size / sum(each.numel() for each in twin.parameters())
    return Loaded(getattr(method, "value", method), bits or None)


def _plain_twin(module: Any) -> nn.Module | None:
    """The model as its config describes it, with no memory for its weights."""
    try:
        with torch.device("meta"):
            return type(module)(copy.deepcopy(module.config))
    # A model's own code may not be able to do without that memory.
    except Exception:
        return None
