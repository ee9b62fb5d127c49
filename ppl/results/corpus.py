"""One model's result on a whole corpus."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ppl.results.values import Interval, binary_units, each_group, exp, json_ready, mean

_DERIVED = ("perplexity", "mean_nll", "bits_per_token", "bits_per_byte", "byte_perplexity", "word_perplexity")
_AVERAGED = ("perplexity", "bits_per_byte")
_BREAKDOWNS = ("groups", "by_position")


def describe_fields(roles: Mapping[str, str]) -> str:
    """Which fields were read as what, as in "prompt: goal; choices: sol1, sol2"."""
    return "; ".join(f"{role.replace('_', ' ')}: {names}" for role, names in roles.items())


@dataclass(frozen=True)
class PositionBin:
    """The tokens before which the model had read from `context` to `last_context` tokens, and their summed loss."""

    context: int
    last_context: int
    tokens: int
    nll: float

    @property
    def mean_nll(self) -> float:
        return self.nll / self.tokens


@dataclass(frozen=True)
class Result:
    """A model's metrics on a whole corpus. One that does not apply is None."""

    nll: float
    tokens: int
    signature: str
    interval: Interval | None = None
    # The UTF-8 bytes of the scored tokens.
    bytes: int | None = None
    # Counted only when every token was scored.
    words: int | None = None
    unscored_tokens: int = 0
    documents: int = 1
    skipped_rows: int = 0
    llama_cpp_error: float | None = None
    model: str | None = None
    # How the head was computed: "fused", "replay" or "logits".
    path: str | None = None
    backend: str | None = None
    # The chats and completions that did not fit in one window, and so were scored without their beginning.
    cut_documents: int = 0
    # Those of `documents` that hold nothing, such as blank lines and nulls.
    empty_documents: int = 0
    # For each field of `group_by` and each of its values, the result of those documents alone.
    groups: Mapping[str, Mapping[str, "Result"]] | None = field(default=None, hash=False)
    by_position: tuple[PositionBin, ...] | None = None
    # The size of the model's weight files. A live model has none, and an adapter has no bits per weight.
    model_bytes: int | None = field(default=None, compare=False)
    bits_per_weight: float | None = field(default=None, compare=False)
    # What the run warned of. A group has none of its own.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    # What was applied from a saved checkpoint, such as "Q4_K_M" or "NVFP4 W4A4".
    quantization: str | None = field(default=None, compare=False)
    # Which of the rows' fields were read as what, as in {"prompt": "question"}.
    fields: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def mean_nll(self) -> float:
        # Only one shard of a divided run can be without tokens.
        return self.nll / self.tokens if self.tokens else math.nan

    @property
    def perplexity(self) -> float:
        return exp(self.mean_nll)

    @property
    def bits_per_token(self) -> float:
        return self.mean_nll / math.log(2)

    @property
    def bits_per_byte(self) -> float | None:
        return self.nll / self.bytes / math.log(2) if self.bytes else None

    @property
    def byte_perplexity(self) -> float | None:
        return exp(self.nll / self.bytes) if self.bytes else None

    @property
    def word_perplexity(self) -> float | None:
        return exp(self.nll / self.words) if self.words else None

    @property
    def macro_average(self) -> dict[str, dict[str, float | None]] | None:
        """For each field, the plain means of its groups' metrics. A small group counts as much as a large one."""
        if self.groups is None:
            return None
        return {
            name: {
                metric: mean([getattr(group, metric) for group in groups.values()]) for metric in _AVERAGED
            }
            for name, groups in self.groups.items()
        }

    @property
    def size_in_words(self) -> str | None:
        if self.model_bytes is None:
            return None
        bits = "" if self.bits_per_weight is None else f", {self.bits_per_weight:.2f} bits per weight"
        return binary_units(self.model_bytes) + bits

    @property
    def fields_in_words(self) -> str:
        return describe_fields(self.fields)

    def with_warnings(self, warnings: tuple[str, ...]) -> "Result":
        """A copy with these warnings after its own."""
        return replace(self, warnings=tuple(dict.fromkeys(self.warnings + warnings)))

    def to_dict(self) -> dict[str, Any]:
        """Every field and metric, ready for strict JSON. A breakdown that was not asked for has no key."""
        names = (*_DERIVED, *(each.name for each in fields(self) if each.name not in _BREAKDOWNS))
        record = {name: json_ready(getattr(self, name)) for name in names}
        if self.groups is not None:
            record["groups"] = each_group(Result.to_dict, self.groups)
            record["macro_average"] = json_ready(self.macro_average)
        if self.by_position is not None:
            record["by_position"] = json_ready(list(map(asdict, self.by_position)))
        return record

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Result":
        values = {each.name: record[each.name] for each in fields(cls) if each.name in record}
        values["nll"], values["warnings"] = float(values["nll"]), tuple(values.get("warnings", ()))
        if values.get("interval") is not None:
            values["interval"] = tuple(map(float, values["interval"]))
        if values.get("llama_cpp_error") is not None:
            values["llama_cpp_error"] = float(values["llama_cpp_error"])
        values["groups"] = each_group(cls.from_dict, values.get("groups"))
        if (bins := values.get("by_position")) is not None:
            values["by_position"] = tuple(PositionBin(**bin | {"nll": float(bin["nll"])}) for bin in bins)
        return cls(**values)

    def __repr__(self) -> str:
        return f"Result(perplexity={self.perplexity:.6g}, tokens={self.tokens}, signature={self.signature!r})"
