"""What a page says in words at its top. Each sentence follows from the numbers alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from markupsafe import Markup

from ppl.report.characters import shorten_from_left
from ppl.report.html.kinds import Part
from ppl.report.notation import format_interval, format_number, format_percent, format_ratio
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result

_MOST_IN_NAME = 48
# A lesser part is named if it makes this share of the gap, and this many times its share of the text.
_NOTABLE_SHARE, _NOTABLE_FACTOR = 0.1, 3


def describe_chance(pair: Comparison) -> str:
    """Whether the difference is beyond chance, and why."""
    if infinite := [side for side in ("base", "other") if math.isinf(getattr(pair, side).nll)]:
        who = "Each model" if len(infinite) == 2 else f"The {infinite[0]} model"
        return f"That cannot be tested. {who} gives a token probability 0, so its loss is infinite."
    if pair.ratio_interval is None:
        return (
            f"That cannot be told from so little text. On this text, the other model's {_name_measure(pair)} "
            f"is {_compare_with_base(pair.ratio)}."
        )
    (low, high), interval = pair.ratio_interval, format_interval(pair.ratio_interval, format_ratio)
    if low == high == 1:
        return "There is no difference to test: both models have the same loss on this text."
    if pair.winner is None:
        return (
            f"No. The 95% interval of the ratio, {interval}, includes 1, so this text as a whole does not show "
            "which model is better."
        )
    words = f"Yes. The 95% interval of the ratio, {interval}, does not include 1."
    base, other = pair.base.interval, pair.other.interval
    if pair.per == "token" and base and other and max(base[0], other[0]) <= min(base[1], other[1]):
        words += (
            " The two models' own intervals overlap, but that does not matter. Each allows for some passages "
            "being harder than others, which cancels in the ratio, since both models read the same passages."
        )
    return words


def describe_hurt(field: str, groups: Mapping[str, Comparison], has_intervals: bool) -> Iterator[Markup]:
    """On which group the other model loses most against the base, and on which it gains most."""
    ranked = [(name, pair) for name, pair in groups.items() if not math.isnan(pair.ratio)]
    hurt = sorted((each for each in ranked if each[1].ratio > 1), key=lambda each: -each[1].ratio)
    helped = sorted((each for each in ranked if each[1].ratio < 1), key=lambda each: each[1].ratio)

    def describe(name: str, pair: Comparison) -> Markup:
        if math.isinf(pair.base.nll + pair.other.nll):
            side = "base" if math.isinf(pair.base.nll) else "other"
            return Markup("{}, where the {} model gives a token probability 0.").format(_quote(name), side)
        if pair.ratio_interval:
            chance = "That is beyond chance." if pair.winner else "That could be chance."
        elif has_intervals:
            chance = "The group has too little text to rule out chance."
        else:
            chance = "Saved runs cannot show whether that is chance."
        return Markup("{}, where its {} is {}. {}").format(
            _quote(name), _name_measure(pair), _compare_with_base(pair.ratio), chance
        )

    worst = "loses most on " + describe(*hurt[0]) if hurt else "is worse on no group."
    yield Markup("By {}, the other model {}").format(_isolate(field), worst)
    if (sure := next((each for each in hurt if each[1].winner), None)) and sure is not hurt[0]:
        yield "Its largest loss that is beyond chance is on " + describe(*sure)
    if helped:
        yield "It gains most on " + describe(*helped[0])


def describe_causes(
    pair: Comparison, kinds: Sequence[Part], document_gaps: Sequence[float]
) -> Iterator[Markup]:
    """Which kind of text, which group and which documents make most of the gap, if it is finite and not 0."""
    total = pair.other.nll - pair.base.nll
    # Where two tokenizers score a few bytes more or less, a tiny gap can have another sign than the ratio.
    if not (math.isfinite(total) and total * (pair.ratio - 1) > 0):
        return
    ways = [(Markup("kind of text"), [replace(it, name=Markup("<b>{}</b>").format(it.name)) for it in kinds])]
    for field, groups in (pair.groups or {}).items():
        parts = [
            Part(_quote(name), _measure_text(it.base) / _measure_text(pair.base), it.base.nll, it.other.nll)
            for name, it in groups.items()
        ]
        ways.append((_isolate(field), parts))
    for way, parts in ways:
        if len(parts) > 1:
            yield Markup("By {}, {}").format(way, _describe_largest(parts, total))
    count, documents = len(document_gaps), pair.base.documents - pair.base.empty_documents
    if 0 < count < documents:
        these = "one with the largest gap makes" if count == 1 else f"{count} with the largest gaps make"
        share = _describe_share(sum(document_gaps) / total)
        yield Markup("Of the {:,} documents, the {} {}.").format(documents, these, share)


def describe_costliest_group(field: str, groups: Mapping[str, Result]) -> Markup:
    """The groups with the highest and the lowest perplexity. There are at least two."""
    ends = [pick(groups, key=lambda name: groups[name].perplexity) for pick in (max, min)]
    highest, lowest = (format_number(groups[name].perplexity) for name in ends)
    if highest == lowest:
        return Markup("By {}, every group has a perplexity of {}.").format(_isolate(field), highest)
    return Markup("By {}, the perplexity is highest on {}, at {}, and lowest on {}, at {}.").format(
        _isolate(field), _quote(ends[0]), highest, _quote(ends[1]), lowest
    )


def _describe_largest(parts: Sequence[Part], total: float) -> Markup:
    """The largest part of the gap, and the next that is out of all proportion to its text."""
    first, *rest = sorted(parts, key=lambda part: -part.gap / total)
    words = Markup("the largest part is on {} ({} of the text): {}.").format(
        first.name, format_percent(first.share), _describe_share(first.gap / total)
    )
    for part in rest:
        if first.gap / total < 1 and part.gap / total >= max(_NOTABLE_SHARE, _NOTABLE_FACTOR * part.share):
            return words + Markup(" Another {} is on {}, with only {} of the text.").format(
                format_percent(part.gap / total), part.name, format_percent(part.share)
            )
    return words


def _describe_share(share: float) -> str:
    if share > 1.0005:
        return "more than the whole gap, since the rest leans the other way"
    return f"{format_percent(min(share, 1))} of the gap"


def _compare_with_base(ratio: float) -> str:
    if ratio == 1:
        return "the same as the base's"
    if not 0.01 < ratio < 2:
        return f"{format_number(ratio, 3)} times the base's"
    return f"{format_number(100 * abs(ratio - 1), 3)}% {'higher' if ratio > 1 else 'lower'} than the base's"


def _measure_text(result: Result) -> int:
    return result.bytes or result.tokens


def _name_measure(pair: Comparison) -> str:
    return "perplexity" if pair.per == "token" else "byte perplexity"


def _isolate(name: str) -> Markup:
    """A user's name for something, whose direction of writing does not reach the sentence."""
    return Markup("<bdi>{}</bdi>").format(shorten_from_left(name, _MOST_IN_NAME))


def _quote(name: str) -> Markup:
    return Markup("“<b>{}</b>”").format(_isolate(name))
