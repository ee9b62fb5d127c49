"""Results as a person reads them."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from rich.text import Text

from ppl.choices import Choices
from ppl.comparison import Comparison
from ppl.report import notation, wording
from ppl.report.breakdown_tables import breakdown_tables
from ppl.report.characters import printable
from ppl.report.notation import fixed
from ppl.report.standard_output import standard_output
from ppl.results import Filtered, Interval, Result

if TYPE_CHECKING:
    from ppl.ranking import Leaderboard

_LABEL_WIDTH = 18
_LISTED = 5
_PATHS = {"fused": "fused", "replay": "replayed in chunks", "logits": "the model's own logits"}

Line = tuple[str, str]


def show(outcome: Result | Comparison, as_json: bool) -> None:
    lines = _of_result(outcome) if isinstance(outcome, Result) else _of_comparison(outcome)
    tables = (line for table in breakdown_tables(outcome) for line in ("", *table.aligned()))
    show_lines(outcome, chain(lines, warning_lines(outcome.warnings)), as_json, tables)


def warning_lines(warnings: Iterable[str]) -> Iterator[Line]:
    """Standard error has shown them too, but is seldom saved with a result."""
    return (("Warning", warning) for warning in warnings)


def show_lines(
    outcome: "Result | Comparison | Choices | Leaderboard | Filtered",
    lines: Iterable[Line],
    as_json: bool,
    after: Iterable[str] = (),
) -> None:
    with standard_output() as console:
        if as_json:
            print(json.dumps(outcome.to_dict(), indent=2, allow_nan=False), file=console.file)
            return
        for label, value in lines:
            style = "bold" if label in ("Perplexity", "Verdict", "Accuracy") else ""
            shown = f"{printable(label)} ".ljust(_LABEL_WIDTH) if value else printable(label)
            console.print(Text.assemble((shown, "dim"), (printable(value), style)))
        for line in after:
            print(line, file=console.file)


def _of_result(result: Result, unit: str = "") -> Iterator[Line]:
    error = "" if result.llama_cpp_error is None else f" ± {fixed(result.llama_cpp_error)}"
    yield "Perplexity", fixed(result.perplexity) + error + unit
    yield "95% interval", _interval(result.interval, result)
    documents = wording.scored_documents(result)
    yield "Tokens scored", f"{result.tokens:,} of {result.tokens + result.unscored_tokens:,}, in {documents}"
    if result.unscored_tokens:
        yield "Not scored", wording.unscored_tokens(result)
    if result.skipped_rows:
        yield "Bad rows skipped", f"{result.skipped_rows:,}"
    if result.cut_documents:
        yield "Documents cut", f"{result.cut_documents:,} did not fit in one window"
    figures = {
        "Mean loss, nats": result.mean_nll,
        "Bits per token": result.bits_per_token,
        "Bits per byte": result.bits_per_byte,
        "Byte perplexity": result.byte_perplexity,
        "Word perplexity": result.word_perplexity,
    }
    yield from ((label, fixed(value)) for label, value in figures.items() if value is not None)
    yield "Model", str(result.model)
    if result.size_in_words is not None:
        yield "Size on disk", result.size_in_words
    yield "Head", f"{_PATHS.get(str(result.path), result.path)}, {result.backend} backend"
    yield "Signature", result.signature


def _of_comparison(comparison: Comparison) -> Iterator[Line]:
    yield "Verdict", comparison.verdict
    yield "Ratio", f"{fixed(comparison.ratio)} (other over base, per {comparison.per})"
    yield "95% interval", _interval(comparison.ratio_interval, comparison)
    yield from comparison.divergence_lines()
    unit = " per token of its own tokenizer; compare the bits per byte" * (comparison.per == "byte")
    for side, result in (("Base", comparison.base), ("Other", comparison.other)):
        yield "", ""
        yield side, str(result.model)
        yield from ((f"  {label}", value) for label, value in _of_result(result, unit) if label != "Model")
    yield from _gaps(comparison)


def _gaps(comparison: Comparison) -> Iterator[Line]:
    tokens = comparison.top_tokens[:_LISTED]
    documents = comparison.top_documents[:_LISTED] if comparison.base.documents > 1 else ()
    if tokens or documents:
        yield "", ""
        yield wording.SIGN_OF_GAP, ""
    if tokens:
        yield "", ""
        yield f"Tokens with the largest gaps, in nats. {wording.share_of_gap(comparison, tokens)}", ""
    for token in tokens:
        base, other = (notation.probability(-logprob) for logprob in (token.base_logprob, token.logprob))
        quote = f"{_quoted(token.context[token.unread :][-30:])} → {_quoted(token.text)}"
        yield (
            f"  {token.gap:+.2f}",
            f"base {base:<17} other {other:<17} {quote}"
            + " (at a window's start)" * bool(token.short_context),
        )
    if documents:
        yield "", ""
        yield f"Documents with the largest gaps, in nats. {wording.share_of_gap(comparison, documents)}", ""
    for document in documents:
        name = "" if document.id is None else f" {_quoted(document.id)}"
        place = "" if document.place is None else f" ({document.place})"
        yield f"  {document.gap:+.2f}", f"document {document.index}{name}{place}"


def _interval(interval: Interval | None, of: Result | Comparison) -> str:
    return f"none; {wording.why_no_interval(of)}" if interval is None else notation.interval(interval)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
