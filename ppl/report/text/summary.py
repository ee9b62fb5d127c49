"""The summaries that the commands print, and their JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.text import Text

from ppl.report import notation
from ppl.report.characters import make_printable
from ppl.report.notation import format_count, format_fixed, format_interval, format_probability
from ppl.report.outputs import open_standard_output
from ppl.report.tables import tabulate_breakdowns
from ppl.results.choices import Choices
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result, describe_fields
from ppl.results.documents import Filtered
from ppl.results.values import Interval
from ppl.table import LABELLED, Table

_LISTED = 5
_HEADS = {"fused": "fused", "replay": "replayed in chunks", "logits": "the model's own logits"}
_HEADLINES = ("Perplexity", "Verdict", "Accuracy")

_Row = Sequence[str]


def show(outcome: Result | Comparison | Choices, as_json: bool) -> None:
    """Print an outcome's summary, or its JSON."""
    if as_json:
        print_json(outcome)
        return
    if isinstance(outcome, Choices):
        blocks, breakdowns = [_tabulate(_summarize_choices(outcome))], _tabulate_accuracies(outcome)
    else:
        blocks = (
            [_tabulate(_summarize_result(outcome))]
            if isinstance(outcome, Result)
            else _tabulate_pair(outcome)
        )
        breakdowns = tabulate_breakdowns(outcome)
    # Standard error has shown the warnings too, but is seldom saved with a result.
    warnings = [("Warning", make_printable(warning)) for warning in outcome.warnings]
    blocks[-1] = replace(blocks[-1], rows=[*blocks[-1].rows, *warnings])
    print_tables([*blocks, *breakdowns])


def print_json(outcome: Any) -> None:
    with open_standard_output() as console:
        print(json.dumps(outcome.to_dict(), indent=2, allow_nan=False), file=console.file)


def print_tables(tables: Iterable[Table]) -> None:
    """Print tables with a blank line between them. In one that has no header, the labels are dim."""
    with open_standard_output() as console:
        for at, table in enumerate(tables):
            if at:
                console.print()
            if table.header:
                print(table, file=console.file)
                continue
            if table.title:
                console.print(Text(table.title, "dim"))
            for (label, *_), line in zip(table.rows, table.format_rows(), strict=True):
                style = "bold" if label in _HEADLINES else ""
                console.print(Text.assemble((label, "dim"), (line.removeprefix(label), style)))


def tabulate_filtered(filtered: Filtered, out: Path) -> Table:
    """The summary of `ppl filter`, which wrote the kept rows to `out`."""
    rows = [
        (label, f"{kept:,} of {count:,} ({kept / count:.1%})")
        for label, kept, count in (
            ("Rows kept", filtered.kept_rows, filtered.rows),
            ("Tokens kept", filtered.kept_tokens, filtered.tokens),
        )
    ]
    if unscored := filtered.unscored_rows:
        rows.append(("Not considered", f"{format_count(unscored, 'row')} with no score or too few tokens"))
    if filtered.kept_range is not None:
        rows.append(
            ("Scores kept", "{} from {:.6g} to {:.6g}".format(filtered.measure, *filtered.kept_range))
        )
    return _tabulate([*rows, ("Written to", str(out))])


def _tabulate(rows: Iterable[_Row], title: str = "", layout: Sequence[str] = LABELLED) -> Table:
    """A table whose first column holds labels, made printable."""
    return Table([list(map(make_printable, row)) for row in rows], title=make_printable(title), layout=layout)


def _summarize_result(result: Result, unit: str = "") -> Iterator[_Row]:
    error = "" if result.llama_cpp_error is None else f" ± {format_fixed(result.llama_cpp_error)}"
    yield "Perplexity", format_fixed(result.perplexity) + error + unit
    yield "95% interval", _describe_interval(result.interval, result)
    documents = notation.describe_documents(result)
    yield "Tokens scored", f"{result.tokens:,} of {result.tokens + result.unscored_tokens:,}, in {documents}"
    if result.unscored_tokens:
        yield "Not scored", notation.describe_unscored(result)
    if result.skipped_rows:
        yield "Bad rows skipped", f"{result.skipped_rows:,}"
    if result.cut_documents:
        yield "Documents cut", f"{result.cut_documents:,} did not fit in one window"
    metrics = {
        "Mean loss, nats": result.mean_nll,
        "Bits per token": result.bits_per_token,
        "Bits per byte": result.bits_per_byte,
        "Byte perplexity": result.byte_perplexity,
        "Word perplexity": result.word_perplexity,
    }
    yield from ((label, format_fixed(value)) for label, value in metrics.items() if value is not None)
    if result.fields:
        yield "Fields read", result.fields_in_words
    yield "Model", str(result.model)
    if result.quantization is not None:
        yield "Quantization", result.quantization
    if result.size_in_words is not None:
        yield "Size on disk", result.size_in_words
    yield "Head", f"{_HEADS.get(str(result.path), result.path)}, {result.backend} backend"
    yield "Signature", result.signature


def _tabulate_pair(comparison: Comparison) -> list[Table]:
    """The blocks of a comparison's summary: the verdict, each model's result, and the largest gaps."""
    verdict = [
        ("Verdict", comparison.verdict),
        ("Ratio", f"{format_fixed(comparison.ratio)} (other over base, per {comparison.per})"),
        ("95% interval", _describe_interval(comparison.ratio_interval, comparison)),
    ]
    blocks = [_tabulate([*verdict, *comparison.summarize_divergence()])]
    unit = " per token of its own tokenizer; compare the bits per byte" * (comparison.per == "byte")
    for side, result in (("Base", comparison.base), ("Other", comparison.other)):
        rows = [(f"  {label}", value) for label, value in _summarize_result(result, unit) if label != "Model"]
        blocks.append(_tabulate([(side, str(result.model)), *rows]))
    if gaps := list(_tabulate_gaps(comparison)):
        blocks += [_tabulate([], notation.SIGN_OF_GAP), *gaps]
    return blocks


def _tabulate_gaps(comparison: Comparison) -> Iterator[Table]:
    if tokens := comparison.top_tokens[:_LISTED]:
        rows: list[_Row] = []
        for token in tokens:
            base, other = format_probability(-token.base_logprob), format_probability(-token.logprob)
            quote = f"{_quote(token.context[token.unread :][-30:])} → {_quote(token.text)}"
            where = " (at a window's start)" if token.short_context else ""
            rows.append((f"  {token.gap:+.2f}", f"base {base}", f"other {other}", quote + where))
        title = f"Tokens with the largest gaps, in nats. {notation.describe_share(comparison, tokens)}"
        yield _tabulate(rows, title, ("<17", "<22", "<23", "<0"))
    if comparison.base.documents > 1 and (documents := comparison.top_documents[:_LISTED]):
        rows = []
        for document in documents:
            name = "" if document.id is None else f" {_quote(document.id)}"
            place = "" if document.place is None else f" ({document.place})"
            rows.append((f"  {document.gap:+.2f}", f"document {document.index}{name}{place}"))
        title = f"Documents with the largest gaps, in nats. {notation.describe_share(comparison, documents)}"
        yield _tabulate(rows, title)


def _summarize_choices(found: Choices) -> Iterator[_Row]:
    yield "Accuracy", f"{found.accuracy:.2%} of {format_count(len(found.items), 'item')}"
    yield "95% interval", format_interval(found.interval, "{:.2%}".format)
    yield "Accuracy per byte", f"{found.accuracy_per_byte:.2%}"
    yield "  per character", f"{found.accuracy_per_character:.2%}"
    yield "Mean margin", f"{found.margin:+.4f} nats, right choice less best wrong one"
    if found.ties:
        are_lost = all(item.loses_ties for item in found.items if item.margin == 0)
        yield (
            "Ties",
            f"{found.ties:,}, {'counted as wrong' if are_lost else 'which went to the earlier choice'}",
        )
    if found.skipped_rows:
        yield "Bad rows skipped", f"{found.skipped_rows:,}"
    if found.cut_documents:
        yield "Choices cut", f"{found.cut_documents:,} did not fit in one window with their prompt"
    yield "Fields read", describe_fields(found.fields)
    yield "Model", str(found.model)
    if found.reference is not None:
        yield "Reference", f"{found.reference}, whose log-probabilities are subtracted"
    yield "Signature", found.signature


def _tabulate_accuracies(found: Choices) -> Iterator[Table]:
    for field, groups in found.groups.items():
        rows = []
        for value, group in groups.items():
            interval = format_interval(group.interval, "{:.2%}".format)
            rows.append((f"  {group.accuracy:7.2%}", interval, f"{len(group.items):,}", f" {value}"))
        yield _tabulate(rows, f"Accuracy by {field}", ("<17", ">18", ">8", "<0"))


def _describe_interval(interval: Interval | None, of: Result | Comparison) -> str:
    return f"none; {notation.explain_no_interval(of)}" if interval is None else format_interval(interval)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
