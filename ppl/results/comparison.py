"""The comparison of two models on one text."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from ppl.results.corpus import Result
from ppl.results.values import Interval, each_group, exp, json_ready
from ppl.table import LABELLED, Table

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
    "delta_p_percentiles",
    "log_ratio",
    "perplexity_difference",
    "correlation",
    "standard_errors",
    "has_other_ids",
    "warnings",
)
_BINS = ("kl_by_position", "kl_by_confidence")
MAIN_PERCENTILES = ("50", "90", "99", "99.9", "100")


@dataclass(frozen=True)
class KlPositionBin:
    """The tokens before which the models had read from `context` to `last_context` tokens, and their mean KL."""

    context: int
    last_context: int
    tokens: int
    mean_kl: float


@dataclass(frozen=True)
class KlConfidenceBin:
    """The tokens to which the base gave a probability from `low` up to `high`, and their mean KL."""

    low: float
    high: float
    tokens: int
    mean_kl: float

    @property
    def label(self) -> str:
        return f"{100 * self.low:g}–{self.high:.0%}"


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
    kl_by_position: tuple[KlPositionBin, ...] | None = None
    kl_by_confidence: tuple[KlConfidenceBin, ...] | None = None
    delta_p_percentiles: Mapping[str, float] | None = None
    # Pearson's correlation of the two models' losses, over the tokens.
    correlation: float | None = None
    # By the metric's name. As in llama.cpp, they take tokens as independent, and so are usually too small.
    standard_errors: Mapping[str, float | None] | None = None

    @property
    def results(self) -> tuple[Result, Result]:
        return self.base, self.other

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.base.warnings + self.other.warnings))

    def with_warnings(self, warnings: tuple[str, ...]) -> "Comparison":
        return replace(self, base=self.base.with_warnings(warnings), other=self.other.with_warnings(warnings))

    @property
    def log_ratio(self) -> float:
        """The other model's mean loss less the base's, in nats."""
        base, other = (
            side.nll / (side.bytes if self.per == "byte" and side.bytes else side.tokens)
            for side in (self.base, self.other)
        )
        return other - base

    @property
    def ratio(self) -> float:
        """The other model's perplexity over the base's: below 1, the other is better."""
        return exp(self.log_ratio)

    @property
    def perplexity_difference(self) -> float | None:
        return self.other.perplexity - self.base.perplexity if self.per == "token" else None

    @property
    def main_kl_percentiles(self) -> dict[str, float]:
        """The few that a summary shows."""
        return {name: kl for name, kl in (self.kl_percentiles or {}).items() if name in MAIN_PERCENTILES}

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
            | {name: getattr(self, name) and list(map(asdict, getattr(self, name))) for name in _BINS}
            | ({} if self.groups is None else {"groups": each_group(Comparison.to_dict, self.groups)})
        )

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Comparison":
        def parse_floats(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
            return dict(values) | {name: float(values[name] or 0) for name in names}

        def parse_bins(kind: type, bins: Any) -> Any:
            return bins and tuple(kind(**parse_floats(each, "mean_kl")) for each in bins)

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
            parse_bins(KlPositionBin, record.get("kl_by_position")),
            parse_bins(KlConfidenceBin, record.get("kl_by_confidence")),
            record.get("delta_p_percentiles"),
            record.get("correlation"),
            record.get("standard_errors"),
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
                "   ".join(f"{name}%: {kl:.3g}" for name, kl in self.main_kl_percentiles.items()),
            )
        if self.kl_by_confidence is not None:
            yield (
                "KL by base's p",
                "   ".join(f"{it.label}: {it.mean_kl:.3g}" for it in self.kl_by_confidence),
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
