"""`ppl choose`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ppl
from ppl.choices import Choices
from ppl.cli import summary
from ppl.cli.flags import InputFlags, OutputFlags, ScoringFlags, with_flag_groups
from ppl.cli.inputs import source_of, unescaped
from ppl.cli.messages import reported
from ppl.cli.shared import MODEL_HELP, Files, import_engine, options_of, prints
from ppl.errors import PplError, naming_flags
from ppl.report.item_table import item_writer
from ppl.report.notation import counted, interval


@with_flag_groups
def choose(
    model: Annotated[str, Argument(help=f"{MODEL_HELP}.", show_default=False)],
    files: Files = None,
    *,
    choices: Annotated[
        str, Option(help="The fields with the choices, as in good,bad; or one field that holds a list.")
    ] = "choices",
    answer_field: Annotated[
        str | None, Option(help="The field with the right choice. Default: answer, or else the first choice.")
    ] = None,
    separator: Annotated[
        str | None, Option(help="Put this before each choice. Default: a space, where one is needed.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write each item's log-probabilities, as JSON Lines.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    inputs: InputFlags,
    scoring: ScoringFlags,
) -> None:
    """Measure accuracy on multiple choice, minimal pairs or preference pairs."""
    with reported(), naming_flags():
        options = options_of(scoring)
        if inputs.text:
            raise PplError(
                "--text has no fields for the choices. Give a file, or standard input with --format jsonl."
            )
        source = source_of(
            files or [],
            inputs,
            OutputFlags(),
            options["distributed"],
            choices=choices,
            answer_field=answer_field,
        )
        save_items = item_writer(output, source.local_files) if output and prints(options) else None
        import_engine()
        scorer = ppl.Scorer(model, scoring.tokenizer, **options)
        found = scorer.choose(source, separator=separator and unescaped(separator))
        # If either the file or standard output fails, the other still gets the work.
        try:
            if save_items is not None:
                save_items(found.items)
        finally:
            if prints(options):
                summary.show_lines(found, _lines(found), as_json)


def _lines(found: Choices) -> Iterator[summary.Line]:
    yield "Accuracy", f"{found.accuracy:.2%} of {counted(len(found.items), 'item')}"
    yield "95% interval", _interval(found)
    yield "Accuracy per byte", f"{found.accuracy_per_byte:.2%}"
    yield "Mean margin", f"{found.margin:+.4f} nats, right choice less best wrong one"
    if found.ties:
        yield "Ties", f"{found.ties:,}, which went to the earlier choice"
    if found.skipped_rows:
        yield "Bad rows skipped", f"{found.skipped_rows:,}"
    if found.cut_documents:
        yield "Choices cut", f"{found.cut_documents:,} did not fit in one window with their prompt"
    yield "Model", str(found.model)
    yield "Signature", found.signature
    yield from summary.warning_lines(found.warnings)
    for name, groups in found.groups.items():
        yield "", ""
        yield f"Accuracy by {name}", ""
        for value, group in groups.items():
            yield f"  {group.accuracy:7.2%}", f"{_interval(group):>18} {len(group.items):>8,}  {value}"


def _interval(found: Choices) -> str:
    return interval(found.interval, "{:.2%}".format)
