"""What callers get back: the scores of corpora, documents, tokens, words and choices, and comparisons."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from decimal import Decimal
from statistics import NormalDist
from typing import Any, Literal, TypeVar, overload

from ppl.table import LABELLED, Table

Interval = tuple[float, float]

_DERIVED = ("perplexity", "mean_nll", "bits_per_token", "bits_per_byte", "byte_perplexity", "word_perplexity")
_AVERAGED = ("perplexity", "bits_per_byte")
_BREAKDOWNS = ("groups", "by_position")
_From = TypeVar("_From")
_To = TypeVar("_To")
_ACCURACIES = ("accuracy", "interval", "accuracy_per_byte", "margin", "ties")
_ABOUT = ("signature", "model", "skipped_rows", "cut_documents", "warnings")
_SUMMARY = (
    "ratio",
    "ratio_interval",
    "winner",
    "verdict",
    "per",
    "kl",
    "kl_percentiles",
    "top1_agreement",
    "kl_interval",
    "delta_p_mean",
    "delta_p_rms",
    "has_other_ids",
    "warnings",
)


def exp(value: float) -> float:
    """The exponential, which is infinite and not an error past the largest float."""
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf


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

    @property
    def mean_nll(self) -> float:
        return self.nll / self.tokens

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


@dataclass(frozen=True)
class DocumentScore:
    """One document's summed loss in nats, and its count of scored tokens."""

    index: int
    nll: float
    tokens: int
    id: str | None = None

    @property
    def perplexity(self) -> float | None:
        return exp(self.nll / self.tokens) if self.tokens else None


@dataclass(frozen=True)
class CompletionScore:
    """A completion's log-probability given its prompt, in nats."""

    logprob: float
    tokens: int
    # Whether every token was the model's first choice.
    is_greedy: bool


@dataclass(frozen=True)
class Filtered:
    """What a filter kept of a corpus. Tokens are those that the run scored."""

    rows: int
    kept_rows: int
    tokens: int
    kept_tokens: int
    # Those with no score or too few tokens, which are dropped before percentiles are taken.
    unscored_rows: int
    measure: str
    # The lowest and the highest score among the kept rows.
    kept_range: Interval | None

    def to_dict(self) -> dict[str, Any]:
        return json_ready(asdict(self))


@dataclass(frozen=True)
class TokenScore:
    """One token. Its scores are None if it is not scored, as a document's first often is not."""

    # Where several tokens make one character, the last of them gets it and the others get no text.
    text: str
    id: int
    logprob: float | None = None
    entropy: float | None = None
    rank: int | None = None
    first_choice: str | None = None
    # In characters, so that `text` is document[start:end]. Token ids have no text to count in.
    start: int | None = None
    end: int | None = None

    @property
    def probability(self) -> float | None:
        return None if self.logprob is None else exp(self.logprob)

    @property
    def bits(self) -> float | None:
        return None if self.logprob is None else abs(self.logprob) / math.log(2)


@dataclass(frozen=True)
class TokenScores(Sequence[TokenScore]):
    """A sequence of a text's tokens, whose texts join to the text. Each field is also there as a list."""

    tokens: tuple[TokenScore, ...]
    result: Result

    @overload
    def __getitem__(self, at: int) -> TokenScore: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[TokenScore]: ...
    def __getitem__(self, at: int | slice) -> TokenScore | Sequence[TokenScore]:
        return self.tokens[at]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def text(self) -> list[str]:
        return [token.text for token in self.tokens]

    @property
    def logprob(self) -> list[float | None]:
        return [token.logprob for token in self.tokens]

    @property
    def entropy(self) -> list[float | None]:
        return [token.entropy for token in self.tokens]

    @property
    def rank(self) -> list[int | None]:
        return [token.rank for token in self.tokens]

    @property
    def first_choice(self) -> list[str | None]:
        return [token.first_choice for token in self.tokens]

    @property
    def start(self) -> list[int | None]:
        return [token.start for token in self.tokens]

    @property
    def end(self) -> list[int | None]:
        return [token.end for token in self.tokens]


@dataclass(frozen=True, slots=True)
class WordScore:
    """One word, and its log-probability in nats given the text before it."""

    # The document's index in the input.
    document: int
    word: str
    # In characters, so that `word` is text[start:end].
    start: int
    end: int
    logprob: float
    # How many tokens it takes, those of the white space before it included.
    tokens: int
    # The document's id.
    id: str | None = None

    @property
    def bits(self) -> float:
        return abs(self.logprob) / math.log(2)


@dataclass(frozen=True, slots=True)
class ItemScore:
    """One item. `logprobs`, in nats, and `bytes` have an entry for each choice."""

    # The row's number in the input, from 0.
    index: int
    logprobs: tuple[float, ...]
    bytes: tuple[int, ...]
    answer: int
    id: str | None = None

    @property
    def picked(self) -> int:
        """The likeliest choice. Of equals it is the first, as in lm-eval."""
        return self.logprobs.index(max(self.logprobs))

    @property
    def picked_per_byte(self) -> int:
        per_byte = [logprob / size for logprob, size in zip(self.logprobs, self.bytes, strict=True)]
        return per_byte.index(max(per_byte))

    @property
    def margin(self) -> float:
        """The right choice's log-probability less that of the best wrong one."""
        right = self.logprobs[self.answer]
        wrong = max(logprob for at, logprob in enumerate(self.logprobs) if at != self.answer)
        return 0.0 if right == wrong else right - wrong

    def to_dict(self) -> dict[str, Any]:
        names = ("index", "id", "answer", "picked", "picked_per_byte", "margin", "logprobs", "bytes")
        return {name: json_ready(getattr(self, name)) for name in names}


@dataclass(frozen=True, repr=False)
class Choices:
    """The result of multiple choice: how often the model found the right choice the likeliest."""

    items: Sequence[ItemScore]
    signature: str
    model: str | None = None
    skipped_rows: int = 0
    # The choices that did not fit in one window together with their prompt.
    cut_documents: int = 0
    # For each field of `group_by`, the items of each of its values.
    groups: Mapping[str, Mapping[str, "Choices"]] = field(default_factory=dict)
    warnings: tuple[str, ...] = field(default=(), compare=False)

    @property
    def accuracy(self) -> float:
        return sum(item.picked == item.answer for item in self.items) / len(self.items)

    @property
    def accuracy_per_byte(self) -> float:
        """The accuracy with each log-probability divided by its choice's bytes, so that long choices can win."""
        return sum(item.picked_per_byte == item.answer for item in self.items) / len(self.items)

    @property
    def interval(self) -> Interval:
        """Wilson's 95% interval of `accuracy`."""
        share, spread = self.accuracy, NormalDist().inv_cdf(0.975) ** 2 / len(self.items)
        half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        low, high = ((share + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
        return max(0.0, min(low, share)), min(1.0, max(high, share))

    @property
    def margin(self) -> float:
        return sum(item.margin for item in self.items) / len(self.items)

    @property
    def ties(self) -> int:
        """The items in which a wrong choice is exactly as likely as the right one, so that their order decides."""
        return sum(item.margin == 0 for item in self.items)

    def to_dict(self) -> dict[str, Any]:
        """Every field and metric, ready for strict JSON."""
        groups = {
            name: {value: group._get_metrics() for value, group in groups.items()}
            for name, groups in self.groups.items()
        }
        about = {name: json_ready(getattr(self, name)) for name in _ABOUT}
        return (
            self._get_metrics() | about | {"groups": groups, "items": [item.to_dict() for item in self.items]}
        )

    def _get_metrics(self) -> dict[str, Any]:
        return {name: json_ready(getattr(self, name)) for name in _ACCURACIES} | {"count": len(self.items)}

    def __repr__(self) -> str:
        return f"Choices(accuracy={self.accuracy:.4f}, items={len(self.items)}, signature={self.signature!r})"


@dataclass(frozen=True)
class TokenGap:
    """One place in the text, and what each model gave its token."""

    document: int
    position: int
    # The text just before the token. Empty for token ids.
    context: str
    text: str
    base_logprob: float
    logprob: float
    # What the other model loses here against the base, in nats.
    gap: float
    # Where its document is in the input, such as "reviews.csv, line 3".
    place: str | None = None
    # How many of the first characters of `context` lie before the window, so that the models never read them.
    unread: int = 0
    # Its tokens of context if the start of a window left it only a few, and otherwise 0.
    short_context: int = 0


@dataclass(frozen=True)
class DocumentGap:
    """One document, and each model's summed loss on it."""

    index: int
    id: str | None
    base_nll: float
    nll: float
    gap: float
    place: str | None = None


@dataclass(frozen=True)
class Comparison:
    """A comparison of `other` against `base`. A metric that does not apply is None."""

    base: Result
    other: Result
    ratio_interval: Interval | None
    # Models with different tokenizers are compared by the byte.
    per: Literal["token", "byte"] = "token"
    # KL(base ‖ other) in nats: its mean over the scored tokens, and its percentiles by name ("50", "99.9").
    kl: float | None = None
    kl_percentiles: Mapping[str, float] | None = None
    top1_agreement: float | None = None
    # Those that added most to the gap between the totals, largest first.
    top_tokens: tuple[TokenGap, ...] = ()
    top_documents: tuple[DocumentGap, ...] = ()
    kl_interval: Interval | None = None
    # The other model's probability of the true token less the base's: its mean, and its root mean square.
    delta_p_mean: float | None = None
    delta_p_rms: float | None = None
    # For each field of `group_by` and each of its values: the results, the ratio, the mean KL and the agreement.
    groups: Mapping[str, Mapping[str, "Comparison"]] | None = field(default=None, hash=False)
    # Whether the other model read with the base's tokenizer, though its own gives this text other ids.
    has_other_ids: bool = False

    @property
    def results(self) -> tuple[Result, Result]:
        return self.base, self.other

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.base.warnings + self.other.warnings))

    def with_warnings(self, warnings: tuple[str, ...]) -> "Comparison":
        return replace(self, base=self.base.with_warnings(warnings), other=self.other.with_warnings(warnings))

    @property
    def ratio(self) -> float:
        """The other model's perplexity over the base's: below 1, the other is better."""
        base, other = (
            side.nll / (side.bytes if self.per == "byte" and side.bytes else side.tokens)
            for side in (self.base, self.other)
        )
        return exp(other - base)

    @property
    def winner(self) -> Literal["base", "other"] | None:
        if self.ratio_interval is None:
            return None
        low, high = self.ratio_interval
        return "base" if low > 1 else "other" if high < 1 else None

    @property
    def verdict(self) -> str:
        measure = "perplexity" if self.per == "token" else "byte perplexity"
        if self.winner is not None:
            side, loser = ("base", "other") if self.winner == "base" else ("other", "base")
            lower = 1 - min(self.ratio, 1 / self.ratio) if self.ratio else 1
            # As a Decimal, a tiny share is written without an exponent.
            share = f"{Decimal(f'{100 * lower:.3g}'):f}%"
            name, losers_name = getattr(self, side).model, getattr(self, loser).model
            words = f"The {side} model wins: " + (
                f"the {measure} of {name} is {share} lower than that of {losers_name}."
                if name and losers_name and name != losers_name
                else f"its {measure} is {share} lower than the {loser}'s."
            )
        elif self.ratio_interval is not None:
            words = "No winner: the 95% interval of the ratio holds 1."
        elif float("inf") in (self.base.nll, self.other.nll):
            words = "No winner: a token of probability 0 leaves the ratio without an interval."
        else:
            words = "No winner: the text is too short to give an interval, which needs about 5 KB."
        if self.per == "byte":
            words += " The tokenizers differ, so token perplexities cannot be compared."
        return words

    def to_dict(self) -> dict[str, Any]:
        """Every field and metric, ready for strict JSON."""
        return json_ready(
            {"base": self.base.to_dict(), "other": self.other.to_dict()}
            | {name: getattr(self, name) for name in _SUMMARY}
            | {name: list(map(asdict, getattr(self, name))) for name in ("top_tokens", "top_documents")}
            | ({} if self.groups is None else {"groups": each_group(Comparison.to_dict, self.groups)})
        )

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Comparison":
        def parse_floats(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
            return dict(values) | {name: float(values[name] or 0) for name in names}

        interval, kl, percentiles = (record[name] for name in ("ratio_interval", "kl", "kl_percentiles"))
        return cls(
            Result.from_dict(record["base"]),
            Result.from_dict(record["other"]),
            interval and (float(interval[0]), float(interval[1])),
            record["per"],
            None if kl is None else float(kl),
            percentiles and parse_floats(percentiles, *percentiles),
            record["top1_agreement"],
            tuple(
                TokenGap(**parse_floats(gap, "base_logprob", "logprob", "gap"))
                for gap in record["top_tokens"]
            ),
            tuple(
                DocumentGap(**parse_floats(gap, "base_nll", "nll", "gap")) for gap in record["top_documents"]
            ),
            record.get("kl_interval") and tuple(record["kl_interval"]),
            record.get("delta_p_mean"),
            record.get("delta_p_rms"),
            each_group(cls.from_dict, record.get("groups")),
            record.get("has_other_ids", False),
        )

    def summarize_divergence(self) -> Iterator[tuple[str, str]]:
        """A label and a text for each metric that needs both models' predictions, if there is one."""
        if self.kl is not None:
            yield "Mean KL", f"{self.kl:.4g} nats"
        if self.kl_interval is not None:
            yield "  95% interval", "{:.4g} to {:.4g}".format(*self.kl_interval)
        if self.kl_percentiles is not None:
            yield (
                "KL percentiles",
                "   ".join(f"{name}%: {kl:.3g}" for name, kl in self.kl_percentiles.items()),
            )
        if self.top1_agreement is not None:
            yield "Top-1 agreement", f"{self.top1_agreement:.2%}"
        if self.delta_p_mean is not None:
            yield "Δp of true token", f"mean {self.delta_p_mean:+.3%}   RMS {self.delta_p_rms:.3%}"

    def __str__(self) -> str:
        lines = [("Verdict", self.verdict), ("Ratio", f"{self.ratio:.4f} (other over base, per {self.per})")]
        if self.ratio_interval is not None:
            lines.append(("  95% interval", "{:.4f} to {:.4f}".format(*self.ratio_interval)))
        lines += self.summarize_divergence()
        for side, result in (("Base", self.base), ("Other", self.other)):
            size = "" if result.size_in_words is None else f"; {result.size_in_words}"
            lines.append((side, f"perplexity {result.perplexity:.4f}{size}"))
        lines += [("Warning", warning) for warning in self.warnings]
        return str(Table(lines, layout=LABELLED))

    def __repr__(self) -> str:
        names = ("kl", "top1_agreement", "delta_p_mean", "delta_p_rms")
        more = "".join(
            f", {name}={value:.4g}" for name in names if (value := getattr(self, name)) is not None
        )
        return f"Comparison(ratio={self.ratio:.6g}, ratio_interval={self.ratio_interval}, winner={self.winner!r}{more})"


def each_group(
    convert: Callable[[_From], _To], groups: Mapping[str, Mapping[str, _From]] | None
) -> dict[str, dict[str, _To]] | None:
    """The same fields and values, with each group converted."""
    if groups is None:
        return None
    return {name: {value: convert(it) for value, it in by_value.items()} for name, by_value in groups.items()}


def mean(values: list[Any]) -> float | None:
    """The mean, or None unless every value is there."""
    return sum(values) / len(values) if values and None not in values else None


def binary_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return (
        f"{size / 1024**power:.{2 if power > 2 else 1}f} {'KMGT'[power - 1]}iB" if power else f"{size} bytes"
    )


def json_ready(value: Any) -> Any:
    """The value for strict JSON, which has no infinity: that is spelled out, and NaN is None."""
    if isinstance(value, Mapping):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [json_ready(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
