"""The phrases that the page and the terminal's summary share."""

import math
from collections.abc import Sequence

from ppl.comparison import Comparison, DocumentGap, TokenGap
from ppl.core.intervals import LEAST_DOCUMENTS
from ppl.core.signature import signature_fields
from ppl.report.characters import shortened, shortened_from_left
from ppl.report.notation import counted, percent
from ppl.results import Result

MOST_IN_NAME = 80
SIGN_OF_GAP = (
    "A gap is the other model's loss less the base's: + where the base is better, - where the other is."
)


def document_name(index: int, id: str | None, place: str | None) -> str:
    """Printable, and short enough for a table. Only a document that is in no file goes by its index."""
    where = f"document {index}" if place is None else shortened_from_left(place, MOST_IN_NAME)
    return where if id is None else f"{where} ({shortened(id, MOST_IN_NAME)})"


def scored_documents(result: Result) -> str:
    """Such as "38 documents, not counting 22 empty rows"."""
    empty = f", not counting {counted(result.empty_documents, 'empty row')}" if result.empty_documents else ""
    return counted(result.documents - result.empty_documents, "document") + empty


def unscored_tokens(result: Result) -> str:
    """How many tokens are not scored, and which, as far as the result tells."""
    fields, documents = signature_fields(result.signature), result.documents - result.empty_documents
    if fields.get("protocol") in ("gptq", "llama.cpp"):
        which = f"which the {fields['protocol']} protocol leaves out"
    elif fields.get("bos") == "never" and result.unscored_tokens == documents:
        which = f"{'the' if documents == 1 else 'each'} document's first, which has no context"
    else:
        which = "which are only context, such as a prompt or the first token of a window"
    return f"{counted(result.unscored_tokens, 'token')}, {which}"


def why_no_interval(outcome: Result | Comparison) -> str:
    is_result = isinstance(outcome, Result)
    if math.isinf(outcome.nll if isinstance(outcome, Result) else outcome.base.nll + outcome.other.nll):
        return "a token has probability 0"
    return "it needs about 5 KB of text" + f", or {LEAST_DOCUMENTS} documents" * is_result


def share_of_gap(comparison: Comparison, listed: Sequence[TokenGap | DocumentGap]) -> str:
    """How much of the gap between the totals these make. They all have its sign."""
    share = sum(each.gap for each in listed) / (comparison.other.nll - comparison.base.nll)
    these = "This one makes" if len(listed) == 1 else f"These {len(listed)} make"
    if not math.isfinite(share) or math.isinf(comparison.base.nll + comparison.other.nll):
        return "A token of probability 0 makes the whole gap infinite."
    rest = ", since the rest lean the other way" if round(share, 2) > 1 else ""
    return f"{these} {percent(share)} of the whole gap{rest}."
