"""Numbers and phrases as the summary, the tables and the pages write them. Losses come in nats."""

import math
from collections.abc import Callable, Sequence

from ppl.core.intervals import LEAST_DOCUMENTS
from ppl.core.signature import signature_fields
from ppl.report.characters import shorten, shorten_from_left
from ppl.results.comparison import Comparison, DocumentGap, TokenGap
from ppl.results.corpus import Result
from ppl.results.values import Interval

LN2 = math.log(2)
NO_VALUE = "–"
_LEAST_PERCENTAGE = 1e-5
_LARGE_NUMBERS = ((1e12, "trillion"), (1e9, "billion"), (1e6, "million"))
_MOST_IN_NAME = 80
SIGN_OF_GAP = (
    "A gap is the other model's loss less the base's: + where the base is better, - where the other is."
)


def format_number(value: float | None, digits: int = 4) -> str:
    """A number to at least `digits` significant digits."""
    if value is None or math.isnan(value):
        return NO_VALUE
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if not value:
        return "0"
    scientific = f"{value:.{digits - 1}e}"
    if not 1e-4 <= abs(value) < 1e9:
        return scientific
    # The exponent after rounding, so that 99.999 gives 100.0 and not 100.00.
    exponent = int(scientific.partition("e")[2])
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}"


def format_fixed(value: float | None) -> str:
    """A number to four decimal places, so that a column lines up."""
    return NO_VALUE if value is None else f"{value:.4f}" if value < 1e9 else f"{value:.4e}"


def format_interval(bounds: Interval | None, write: Callable[[float], str] = format_fixed) -> str:
    return NO_VALUE if bounds is None else " to ".join(map(write, bounds))


def format_ratio(value: float) -> str:
    """A ratio, with enough digits to show how far it is from 1."""
    return format_number(value, 4 + _count_nines(value))


def format_bits(nats: float) -> str:
    return f"{nats / LN2:,.2f}" if abs(nats) < 1e6 else format_gap(nats)


def format_gap(nats: float) -> str:
    """A difference of losses, in bits. Between a model and its quantized copy it can be very small."""
    return format_number(nats / LN2, 3)


def format_signed_gap(nats: float) -> str:
    return "+" * (nats > 0) + format_gap(nats)


def format_percent(share: float | None) -> str:
    """A percentage. One that would take many zeros is given as odds: "1 in 35 million"."""
    if share is None:
        return NO_VALUE
    if not 0 < share < _LEAST_PERCENTAGE:
        return format_number(100 * share, max(_count_nines(share) + 1, 3)) + "%"
    odds = float(f"{1 / max(share, 1e-300):.3g}")
    if odds >= 1e15:
        return f"1 in 10^{round(-math.log10(share))}"
    size, name = next(((size, name) for size, name in _LARGE_NUMBERS if odds >= size), (1, ""))
    return f"1 in {odds / size:,g} {name}".rstrip()


def format_probability(nll: float) -> str:
    return format_percent(math.exp(-nll))


def format_rank(rank: int) -> str:
    """A rank as an ordinal. Rank 0 is the model's first choice: "1st"."""
    number = rank + 1
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _count_nines(value: float) -> int:
    """In how many decimal places a value agrees with 1, up to five, beyond which float32 is noise."""
    distance = abs(value - 1)
    return min(math.floor(-math.log10(distance)), 5) if 0 < distance < 1 else 0


def name_document(index: int, id: str | None, place: str | None) -> str:
    """A document's printable name, short enough for a table. Only one that is in no file goes by its index."""
    where = f"document {index}" if place is None else shorten_from_left(place, _MOST_IN_NAME)
    return where if id is None else f"{where} ({shorten(id, _MOST_IN_NAME)})"


def describe_documents(result: Result) -> str:
    """The count of scored documents, as in "38 documents, not counting 22 empty rows"."""
    empty = (
        f", not counting {format_count(result.empty_documents, 'empty row')}"
        if result.empty_documents
        else ""
    )
    return format_count(result.documents - result.empty_documents, "document") + empty


def describe_unscored(result: Result) -> str:
    """How many tokens are not scored, and which, as far as the result tells."""
    fields, documents = signature_fields(result.signature), result.documents - result.empty_documents
    if fields.get("protocol") in ("gptq", "llama.cpp"):
        which = f"which the {fields['protocol']} protocol leaves out"
    elif fields.get("bos") == "never" and result.unscored_tokens == documents:
        which = f"{'the' if documents == 1 else 'each'} document's first, which has no context"
    else:
        which = "which are only context, such as a prompt or the first token of a window"
    return f"{format_count(result.unscored_tokens, 'token')}, {which}"


def explain_no_interval(outcome: Result | Comparison) -> str:
    is_result = isinstance(outcome, Result)
    if math.isinf(outcome.nll if isinstance(outcome, Result) else outcome.base.nll + outcome.other.nll):
        return "a token has probability 0"
    return "it needs about 5 KB of text" + f", or {LEAST_DOCUMENTS} documents" * is_result


def name_winner(pair: Comparison) -> str:
    """A table's cell: the side that wins, or why neither does."""
    if pair.ratio_interval is not None:
        return pair.winner or "tie"
    return "infinite loss" if math.isinf(pair.base.nll + pair.other.nll) else "too little text"


def describe_share(comparison: Comparison, listed: Sequence[TokenGap | DocumentGap]) -> str:
    """A sentence on how much of the gap between the totals these make. They all have its sign."""
    share = sum(each.gap for each in listed) / (comparison.other.nll - comparison.base.nll)
    these = "This one makes" if len(listed) == 1 else f"These {len(listed)} make"
    if not math.isfinite(share) or math.isinf(comparison.base.nll + comparison.other.nll):
        return "A token of probability 0 makes the whole gap infinite."
    rest = ", since the rest lean the other way" if round(share, 2) > 1 else ""
    return f"{these} {format_percent(share)} of the whole gap{rest}."
