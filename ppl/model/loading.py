"""Load a checkpoint's weights into a model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
from transformers.quantizers import AutoHfQuantizer
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from ppl.checkpoints.locating import Checkpoint
from ppl.core.options import Options, dtype_name
from ppl.errors import PplError, not_causal, option
from ppl.model import live
from ppl.model.adapters import SavedAdapter
from ppl.model.gguf.config import config_of
from ppl.model.gguf.description import Description
from ppl.model.overrides import KERNEL_SETTINGS, needs_download
from ppl.model.placement import choose_device, loading_keywords, own_memory
from ppl.model.unused_weights import check_weights

# On a GPU, these keep their weights packed for kernels from the hub. Dequantized, they need none.
_NEED_HUB_KERNELS = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}


def load_model(checkpoint: Checkpoint, options: Options) -> torch.nn.Module:
    base = checkpoint.adapter_base()
    if base is None and checkpoint.base_model is not None:
        raise PplError(
            f'{option("base_model")} is for an adapter, and "{checkpoint.name}" is none. Leave it out.'
        )
    if base is None:
        return _load_weights(checkpoint, options, "model")
    with checkpoint.explaining_errors("adapter"):
        adapter = SavedAdapter.read(checkpoint)
        model = _load_weights(base, options, "adapter's base model", adapter.is_multimodal)
        return adapter.on(model, own_memory(options))


def _load_weights(
    checkpoint: Checkpoint, options: Options, what: str, with_images: bool = False
) -> torch.nn.Module:
    """`with_images` asks for the whole of a multimodal model, where its language model would do."""
    device = choose_device(options)
    if options.distributed and device.type == "cuda":
        # A quantizer's library may work on the current GPU, which is the first for every process.
        torch.cuda.set_device(device)
    with checkpoint.explaining_errors(what):
        load = _gguf_loader(checkpoint) if checkpoint.is_gguf else _loader(checkpoint, with_images)
        model, report = load(
            # A 16-bit dtype would round a GGUF file's weights a second time.
            dtype=options.dtype or ("float32" if device.type == "cpu" or checkpoint.is_gguf else "auto"),
            # transformers would swap layers for kernels that it downloads.
            use_kernels=False,
            output_loading_info=True,
            **loading_keywords(options),
        )
    check_weights(checkpoint.name, model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    return model


def _loader(checkpoint: Checkpoint, with_images: bool) -> Callable[..., Any]:
    source, keywords = checkpoint.locate()
    keywords["trust_remote_code"] = checkpoint.trust_remote_code
    config = AutoConfig.from_pretrained(source, **keywords)
    if method := _unknown_quantization(config):
        raise PplError(
            f'"{checkpoint.name}" is quantized with {method}, which this transformers cannot read. '
            "Upgrade transformers, or load the model with the quantizer's own library and pass it live."
        )
    auto_class = _auto_class(checkpoint.name, config, with_images)
    if not checkpoint.trust_remote_code:
        keywords |= _without_downloaded_kernels(config)
    # A model saved for tracing has return_dict off, and its own forward then fails.
    return partial(auto_class.from_pretrained, source, return_dict=True, **keywords)


def _without_downloaded_kernels(config: Any) -> dict[str, Any]:
    """The keywords that replace each setting of this config for which transformers would download a kernel."""
    keywords: dict[str, Any] = {}
    for part in _with_inner_configs(config):
        for name in KERNEL_SETTINGS:
            if needs_download(name, getattr(part, f"_{name}", None)):
                keywords[name] = None
        settings = getattr(part, "quantization_config", None)
        if isinstance(settings, dict) and settings.get("quant_method") in _NEED_HUB_KERNELS:
            keywords["quantization_config"] = _NEED_HUB_KERNELS[settings["quant_method"]](dequantize=True)
    return keywords


def _with_inner_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        yield from _with_inner_configs(getattr(config, name, None))


def _gguf_loader(checkpoint: Checkpoint) -> Callable[..., Any]:
    file = Description(checkpoint.read_gguf())
    # It imports gguf, which is an extra.
    from ppl.model.gguf.weights import weights_of

    config = config_of(file)
    weights = weights_of(file, config)
    file.refuse_the_rest()
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return partial(model_class.from_pretrained, None, config=config, state_dict=weights)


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
    """transformers skips a method that it does not know, and reads the weights without their scales."""
    for part in _with_inner_configs(config):
        settings = getattr(part, "quantization_config", None)
        if isinstance(settings, dict) and not AutoHfQuantizer.supports_quant_method(settings):
            return str(settings.get("quant_method"))
    return None


def refuse_skipped_quantization(model: torch.nn.Module) -> None:
    """For a live model, which the quantizer's own library would have given layers or tensors of its own."""
    method = _unknown_quantization(getattr(model, "config", None))
    parts = (*model.modules(), *model.parameters())
    if method and all(type(part).__module__.startswith(("torch.nn.", "transformers.")) for part in parts):
        raise PplError(
            f"This model's config says that it is quantized with {method}, but it has only plain layers. "
            "If transformers alone loaded it, its weights lack their scales, so load it with the quantizer's own "
            "library. If you have dequantized it, delete `model.config.quantization_config`."
        )


def refuse_load_options(module: torch.nn.Module, options: Options) -> None:
    """A live model is already loaded. Ignoring an option would label its figure with a setting that it lacks."""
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
    for name, conflicting in conflicts.items():
        if conflicting:
            raise PplError(
                f"A live model keeps its own device and dtype ({device}, {dtype_name(dtype)}), so {option(name)} "
                # Not `model.to(dtype)`, which rounds RoPE's frequencies too and so gives another figure.
                "cannot apply. Pass the model's name, or load it again with that setting in from_pretrained."
            )
