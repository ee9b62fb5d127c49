"""Models and tokenizers from a hub name, a folder, a PEFT adapter or a GGUF file."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from ppl.core.options import Options
from ppl.errors import PplError, PplWarning, first_line
from ppl.model.adapters import Adapter
from ppl.model.checks import is_out_of_memory
from ppl.model.live import not_causal


def is_name(model: object) -> bool:
    return isinstance(model, str | os.PathLike)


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
        raise PplError(f'This machine has no device "{device}". Leave the device out to use the best one.')
    return device


def adapter_base(name: str, revision: str | None) -> tuple[str, str | None] | None:
    """The name and revision of the model under an adapter, or None if `name` is no adapter."""
    adapter = _adapter(name, revision, "model")
    return None if adapter is None else (adapter.base, adapter.base_revision)


def load_model(name: str, options: Options) -> torch.nn.Module:
    adapter = _adapter(name, options.revision, "model")
    if adapter is None:
        return _load_checkpoint(name, options.revision, options)
    model = _load_checkpoint(adapter.base, adapter.base_revision, options, "adapter's base model")
    with _explained(name, "adapter"):
        return adapter.applied_to(model)


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """The tokenizer saved with a model, or with the base of an adapter that has none."""
    adapter = _adapter(name, revision, "tokenizer")
    with _explained(name, "tokenizer"):
        if adapter is not None and not _has_tokenizer(name, revision):
            return load_tokenizer(adapter.base, adapter.base_revision, trust_remote_code)
        source, arguments = _locate(name, revision, trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(source, **arguments)
    # A folder with a config and no tokenizer files yields a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise PplError(f'"{name}" holds no tokenizer. Name one with --tokenizer, or give token ids.')
    return tokenizer


def _adapter(name: str, revision: str | None, what: str) -> Adapter | None:
    with _explained(name, what):
        return None if _is_gguf(name) else Adapter.find(name, revision)


def _has_tokenizer(name: str, revision: str | None) -> bool:
    return any(
        cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        for file in ("tokenizer_config.json", "tokenizer.json")
    )


def _load_checkpoint(
    name: str, revision: str | None, options: Options, what: str = "model"
) -> torch.nn.Module:
    device = choose_device(options)
    on_cpu = device.type == "cpu" or options.device_map == "cpu"
    source, arguments = _locate(name, revision, options.trust_remote_code)
    with _explained(name, what):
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


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).is_dir()


def _locate(name: str, revision: str | None, trust_remote_code: bool) -> tuple[str, dict[str, Any]]:
    # transformers takes any true value for consent, "no" too, and asks at the terminal when given None.
    if not isinstance(trust_remote_code, bool):
        raise PplError(f"trust_remote_code must be True or False, not {trust_remote_code!r}.")
    arguments: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    if not _is_gguf(name):
        return name, arguments
    if not find_spec("gguf"):
        raise PplError(f'"{name}" is a GGUF file. Install gguf to load it: pip install gguf')
    path = Path(name)
    if path.is_file():
        return str(path.parent.absolute()), arguments | {"gguf_file": path.name}
    if name.count("/") < 2 or _is_path(name):
        raise PplError(f'There is no file "{name}". Name one on the hub as owner/repository/file.gguf.')
    owner, repository, file = name.split("/", 2)
    return f"{owner}/{repository}", arguments | {"gguf_file": file}


def _is_path(name: str) -> bool:
    """Whether it cannot be a name on the hub."""
    return Path(name).is_absolute() or name.startswith((".", "~"))


@contextmanager
def _explained(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except PplError:
        raise
    # The hub client and each file format have exception types of their own.
    except Exception as error:
        raise PplError(f'Cannot load the {what} "{name}". {_advice(name, what, error)}') from error


def _advice(name: str, what: str, error: Exception) -> str:
    path = Path(name)
    if "trust_remote_code" in str(error):
        return "It needs to run code of its own. If you trust that code, pass --trust-remote-code."
    if is_out_of_memory(error):
        return "It does not fit in memory. Use --dtype bfloat16, or --device-map auto."
    if "ignore_mismatched_sizes" in str(error) or "size mismatch" in str(error):
        return "Some of its weights do not have the shapes that its config calls for."
    if _is_path(name) and not path.exists():
        return "There is no such folder."
    if path.is_file() and not _is_gguf(name):
        return "That is a file. Name the folder that holds it."
    if what == "tokenizer":
        return f"Name another with --tokenizer, or give token ids. The cause was: {first_line(error)}"
    if path.is_dir() and what != "adapter" and not (path / "config.json").exists():
        return "The folder has no config.json. Name one that save_pretrained wrote."
    if path.exists() or not isinstance(error, OSError):
        return f"The cause was: {first_line(error)}"
    return (
        f"Check the name and the revision, and that you can reach the hub. The cause was: {first_line(error)}"
    )
