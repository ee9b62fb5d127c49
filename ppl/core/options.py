"""The options of a scorer, each with the help of its flag. They are checked before anything is loaded."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from os import PathLike
from typing import Annotated, Any

from ppl.core.protocols import PROTOCOLS
from ppl.errors import PplError, option

BOS_RULES = ("auto", "never", "document", "window")
BACKENDS = ("auto", "triton", "torch")
DTYPES = ("float32", "float16", "bfloat16")
METRICS = ("min-k", "min-k++", "zlib")
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "auto": None}


@dataclass(frozen=True)
class Flag:
    """How `--help` shows an option. The flag's name, type and default follow from the option's own."""

    help: str
    section: str | None = None
    aliases: Collection[str] = ()
    metavar: str | None = None


protocol_flag = partial(Flag, section="Protocol")
model_flag = partial(Flag, section="Model and machine")
output_flag = partial(Flag, section="Output")


@dataclass(frozen=True)
class Options:
    """How to load a model and score with it. Each field is a keyword in Python and a flag of the command."""

    protocol: Annotated[str, protocol_flag("sliding (the default), gptq, llama.cpp, lm-eval or trainer.")] = (
        "sliding"
    )
    window: Annotated[int | None, protocol_flag("Tokens per window. Default: context, up to 2048.")] = None
    stride: Annotated[int | None, protocol_flag("Tokens between windows. Default: half the window.")] = None
    bos: Annotated[str, protocol_flag("Where the BOS token goes: auto, never, document or window.")] = "auto"
    special_tokens: Annotated[
        str | None, protocol_flag("Read special tokens as text, or parse them. Default: the protocol's.")
    ] = None
    batch_tokens: Annotated[int | None, model_flag("Tokens in a batch. Changes no score.")] = None
    device: Annotated[str | None, model_flag("cpu, cuda, cuda:N or mps. Default: the best present.")] = None
    dtype: Annotated[
        str | None, model_flag("float32, float16 or bfloat16. Default: the checkpoint's; float32 on a CPU.")
    ] = None
    backend: Annotated[str, model_flag("auto, triton or torch.")] = "auto"
    revision: Annotated[str | None, model_flag("The model's branch, tag or commit.")] = None
    base_model: Annotated[Any, model_flag("An adapter's base. Default: the one that it names.")] = None
    device_map: Annotated[
        str | Mapping[str, Any] | None, model_flag("Spread the model with accelerate, as by: auto.")
    ] = None
    trust_remote_code: Annotated[bool, model_flag("Run the model's own code.")] = False
    distributed: Annotated[bool, model_flag("Divide the work among ranks. Default: under torchrun.")] = False
    progress: Annotated[bool, output_flag("Show progress on standard error.")] = False
    # In Python, it may also be the template itself.
    chat_template: Annotated[
        str | PathLike[str] | None, model_flag("A Jinja file, in place of the tokenizer's template.")
    ] = None
    share_prefixes: Annotated[bool, model_flag("Prefill a shared prefix once. Changes no score.")] = True
    # In Python, it may also be a number of bytes.
    max_memory: Annotated[
        str | None,
        model_flag("Memory to use, such as 8GiB. Default: what the device has free.", metavar="SIZE"),
    ] = None
    stream_layers: Annotated[
        bool | None, model_flag("Hold one layer at a time. Default: only if the model does not fit.")
    ] = None
    quantize_activations: Annotated[
        bool, model_flag("Quantize activations and the KV cache where the checkpoint declares it.")
    ] = True

    def __post_init__(self) -> None:
        _check_choice("protocol", self.protocol, PROTOCOLS)
        _check_choice("bos", self.bos, BOS_RULES)
        _check_choice("backend", self.backend, BACKENDS)
        if self.special_tokens is not None:
            _check_choice("special_tokens", self.special_tokens, ("text", "parse"))
        if self.dtype is not None:
            _check_choice("dtype", self.dtype, DTYPES)
        if self.max_memory is not None:
            parse_size(self.max_memory)
        for name in ("stream_layers", "quantize_activations"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise PplError(f"{option(name)} must be True or False, not {value!r}.")
        for name in ("device", "max_memory", "stream_layers"):
            if getattr(self, name) and self.device_map is not None:
                raise PplError(
                    f"{option(name)} and {option('device_map')} both place the model. Give only one of them."
                )

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Options from keyword arguments. `None` stands for the default."""
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise PplError(f'Unknown option "{name}". The options are {", ".join(known)}.')
        values = {name: value for name, value in given.items() if value is not None}
        for name, least in (("window", 2), ("stride", 1), ("batch_tokens", 1)):
            if name in values:
                values[name] = whole_number(name, values[name], least)
        if "dtype" in values:
            dtype = dtype_name(values["dtype"])
            values["dtype"] = _DTYPE_ALIASES.get(dtype, dtype)
        if "device" in values:
            device = values["device"]
            device = f"cuda:{device}" if isinstance(device, int) else str(device)
            values["device"] = None if device == "auto" else device
        return cls(**values)


def parse_metric_names(names: str | Sequence[str] | None) -> list[str]:
    """The names of metrics, each once and in the order of `METRICS`."""
    given = [names] if isinstance(names, str) else list(names or ())
    for name in given:
        if name not in METRICS:
            raise PplError(f"Unknown metric {name!r}. Choose from {', '.join(METRICS)}.")
    return [name for name in METRICS if name in given]


def parse_min_k(share: object) -> float:
    if share is None:
        return 0.2
    if isinstance(share, bool) or not (isinstance(share, Real) and 0 < float(share) <= 1):
        raise PplError(
            f"{option('min_k')} is a share of the tokens above 0 and up to 1, such as 0.2, not {share!r}."
        )
    return float(share)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def parse_size(size: object) -> int:
    """The bytes in a size such as "8GiB" or "500 MB". A bare "8G" is binary, as it is for SLURM and Docker."""
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0:
        return int(size)
    if (found := re.fullmatch(r"(\d+\.?\d*) ?([kmgt])(i?b|i|)", str(size).strip().lower())) is None:
        raise PplError(
            f"{option('max_memory')} must be a size with a unit, such as 8GiB or 500MB, not {size!r}."
        )
    return int(float(found[1]) * (1000 if found[3] == "b" else 1024) ** ("kmgt".index(found[2]) + 1))


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise PplError(f"Unknown {option(name)} {value!r}. Choose one of {', '.join(choices)}.")


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PplError(f"{option(name)} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
