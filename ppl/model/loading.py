"""Models and tokenizers from a hub name, a folder, a PEFT adapter or a GGUF file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import find_adapter_config_file

from ppl.errors import PplError, first_line
from ppl.model.live import not_causal
from ppl.options import Options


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
    if name.lower().endswith(".gguf"):
        return None
    with _explained(name, "model"):
        path = find_adapter_config_file(name, revision=revision)
        if path is None:
            return None
        config = json.loads(Path(path).read_text())
    if not config.get("base_model_name_or_path"):
        raise PplError(f'The adapter "{name}" names no base model. Set it in its adapter_config.json.')
    return config["base_model_name_or_path"], config.get("revision")


def load_model(name: str, options: Options) -> torch.nn.Module:
    base = adapter_base(name, options.revision)
    if base is None:
        return _load_checkpoint(name, options.revision, options)
    if not find_spec("peft"):
        raise PplError(f'"{name}" is a PEFT adapter. Install peft to load it: pip install peft')
    from peft import PeftModel

    model = _load_checkpoint(*base, options)
    with _explained(name, "adapter"):
        return PeftModel.from_pretrained(model, name, revision=options.revision).eval()


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """The tokenizer saved with a model, or with the base of an adapter that has none."""
    try:
        with _explained(name, "tokenizer"):
            source, arguments = _locate(name, revision, trust_remote_code)
            tokenizer = AutoTokenizer.from_pretrained(source, **arguments)
        # A folder with a config and no tokenizer files yields a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise PplError(f'"{name}" holds no tokenizer. Name one with --tokenizer, or give token ids.')
    except PplError:
        base = adapter_base(name, revision)
        if base is None:
            raise
        return load_tokenizer(*base, trust_remote_code)
    return tokenizer


def _load_checkpoint(name: str, revision: str | None, options: Options) -> torch.nn.Module:
    device = choose_device(options)
    source, arguments = _locate(name, revision, options.trust_remote_code)
    with _explained(name, "model"):
        config = AutoConfig.from_pretrained(source, **arguments)
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", {}
    )
    if getattr(config, "is_encoder_decoder", False) or not is_known:
        raise not_causal(f'"{name}" is a {config.model_type} model')
    with _explained(name, "model"):
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=options.dtype or ("float32" if device.type == "cpu" else "auto"),
            device_map=options.device_map or (None if device.type == "cpu" else device),
            output_loading_info=True,
            **arguments,
        )
    missing = sorted(report["missing_keys"])
    if missing:
        raise PplError(
            f'The checkpoint "{name}" lacks {len(missing)} of the weights that a causal language model needs, '
            f"such as {missing[0]}, and random ones would give a meaningless figure. "
            "Use a checkpoint that was saved with its head."
        )
    return model


def _locate(name: str, revision: str | None, trust_remote_code: bool) -> tuple[str, dict[str, Any]]:
    # An explicit False keeps transformers from asking at the terminal.
    arguments: dict[str, Any] = {"revision": revision, "trust_remote_code": bool(trust_remote_code)}
    if not name.lower().endswith(".gguf"):
        return name, arguments
    if not find_spec("gguf"):
        raise PplError(f'"{name}" is a GGUF file. Install gguf to load it: pip install gguf')
    path = Path(name)
    if path.is_file() or name.count("/") < 2 or path.is_absolute():
        return str(path.parent.absolute()), arguments | {"gguf_file": path.name}
    owner, repository, file = name.split("/", 2)
    return f"{owner}/{repository}", arguments | {"gguf_file": file}


@contextmanager
def _explained(name: str, what: str) -> Iterator[None]:
    try:
        yield
    # The hub client and each file format have exception types of their own.
    except Exception as error:
        if "trust_remote_code" in str(error):
            advice = "It needs to run code of its own. If you trust that code, pass --trust-remote-code."
        elif isinstance(error, torch.OutOfMemoryError):
            advice = "It does not fit in memory. Use --dtype bfloat16, or --device-map auto."
        else:
            advice = (
                f"Check the name or folder, and that you can reach it; the cause was: {first_line(error)}"
            )
        raise PplError(f'Cannot load the {what} "{name}". {advice}') from error
