"""Load a checkpoint's weights into a model."""

import os
import warnings
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
from transformers.quantizers import AutoHfQuantizer

from ppl.checkpoints.locating import Checkpoint
from ppl.core.options import Options, dtype_name
from ppl.errors import PplError, PplWarning, not_causal, option
from ppl.model import live
from ppl.model.adapters import apply_adapter


def choose_device(options: Options) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if options.device is None else torch.device(options.device)
    except RuntimeError:
        raise PplError(f'Unknown device "{options.device}". Use cpu, cuda, cuda:N or mps.') from None
    if device.type == "cpu":
        return device
    if device.index is None and options.distributed:
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type != best.type or (device.index or 0) >= torch.accelerator.device_count():
        raise PplError(
            f'This machine has no device "{device}". Leave {option("device")} out to use the best one.'
        )
    return device


def load_model(checkpoint: Checkpoint, options: Options) -> torch.nn.Module:
    base = checkpoint.adapter_base()
    if base is None:
        return _load_weights(checkpoint, options, "model")
    model = _load_weights(base, options, "adapter's base model")
    with checkpoint.explaining_errors("adapter"):
        return apply_adapter(checkpoint, model)


def _load_weights(checkpoint: Checkpoint, options: Options, what: str) -> torch.nn.Module:
    name = checkpoint.name
    device = choose_device(options)
    on_cpu = device.type == "cpu" or options.device_map == "cpu"
    source, arguments = checkpoint.locate()
    with checkpoint.explaining_errors(what):
        config = AutoConfig.from_pretrained(source, **arguments)
        _check_quantization(name, config)
        model, report = _auto_class(name, config).from_pretrained(
            source,
            dtype=options.dtype or ("float32" if on_cpu else "auto"),
            device_map=options.device_map or (None if on_cpu else device),
            output_loading_info=True,
            # A model saved for tracing has this off, and its own forward then fails.
            return_dict=True,
            **arguments,
        )
    _check_weights(name, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    return model


def _auto_class(name: str, config: Any) -> Any:
    if not getattr(config, "is_encoder_decoder", False):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
            config, "auto_map", {}
        ):
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise not_causal(f'"{name}" is a {config.model_type} model')


def _check_quantization(name: str, config: Any) -> None:
    """transformers skips a method that it does not know, and reads the weights without their scales."""
    settings = getattr(config, "quantization_config", None)
    if isinstance(settings, dict) and not AutoHfQuantizer.supports_quant_method(settings):
        raise PplError(
            f'"{name}" is quantized with {settings.get("quant_method")}, which this transformers cannot read. '
            "Upgrade transformers, or load the model with its own library and pass it live."
        )


def _check_weights(name: str, missing: list[str], unused: list[str]) -> None:
    if missing:
        raise PplError(
            f'Perplexity needs a causal language model with all its weights, but "{name}" lacks {len(missing)}, '
            f"such as {missing[0]}, and random ones would give a meaningless figure. "
            "Use a checkpoint that was saved with its head."
        )
    if unused:
        warnings.warn(
            f'"{name}" holds {len(unused)} weights that its language model does not use, such as {unused[0]}. '
            "The figures are those of the model without them.",
            PplWarning,
            stacklevel=2,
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
    for name, conflicting in conflicts.items():
        if conflicting:
            raise PplError(
                f"A live model keeps its own device and dtype ({device}, {dtype_name(dtype)}), so {option(name)} "
                "cannot apply. Convert a copy of the model yourself, or pass its name."
            )
