"""The options of a scorer, checked before anything is loaded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from os import PathLike
from typing import Any

from ppl.core.protocols import PROTOCOLS
from ppl.errors import PplError, option

BOS_RULES = ("auto", "never", "document", "window")
BACKENDS = ("auto", "triton", "torch")
DTYPES = ("float32", "float16", "bfloat16")
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "auto": None}


@dataclass(frozen=True)
class Options:
    """How to load a model and score with it. Each field is a keyword in Python and a flag of the command."""

    protocol: str = "sliding"
    window: int | None = None
    stride: int | None = None
    bos: str = "auto"
    special_tokens: str | None = None
    batch_tokens: int | None = None
    device: str | None = None
    dtype: str | None = None
    backend: str = "auto"
    revision: str | None = None
    # The name or folder of an adapter's base.
    base_model: Any = None
    device_map: str | Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    distributed: bool = False
    progress: bool = False
    # A file, or the template itself.
    chat_template: str | PathLike[str] | None = None
    share_prefixes: bool = True

    def __post_init__(self) -> None:
        _check_choice("protocol", self.protocol, PROTOCOLS)
        _check_choice("bos", self.bos, BOS_RULES)
        _check_choice("backend", self.backend, BACKENDS)
        if self.special_tokens is not None:
            _check_choice("special_tokens", self.special_tokens, ("text", "parse"))
        if self.dtype is not None:
            _check_choice("dtype", self.dtype, DTYPES)
        if self.device is not None and self.device_map is not None:
            raise PplError(
                f"{option('device')} and {option('device_map')} both place the model. Give only one of them."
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


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise PplError(f"Unknown {option(name)} {value!r}. Choose one of {', '.join(choices)}.")


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PplError(f"{option(name)} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
