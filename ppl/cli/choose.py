"""`ppl choose`."""

from pathlib import Path
from typing import Annotated

import ppl
from ppl.cli.flags import Files, InputFlags, Json, Model, ScoringFlags, input_flag, out_flag
from ppl.cli.inputs import read_source
from ppl.cli.messages import report_errors
from ppl.cli.startup import check_options, import_engine, is_printer
from ppl.core.options import model_flag
from ppl.errors import PplError
from ppl.report.text import summary
from ppl.report.text.rows import prepare_item_writer


def choose(
    model: Model,
    files: Files = None,
    *,
    choices: Annotated[
        str,
        input_flag(
            "The fields with the choices, as in good,bad; or one with a list. Default: by the row's shape."
        ),
    ] = "choices",
    answer_field: Annotated[
        str | None, input_flag("The field with the right choice; '' if that is always the first.")
    ] = None,
    answers_from: Annotated[
        int | None, input_flag("0 or 1: what numbered answers count from, if the file leaves that open.")
    ] = None,
    reference: Annotated[
        str | None, model_flag("Rank by log-probability less this model's, as DPO's implicit reward does.")
    ] = None,
    inputs: InputFlags,
    scoring: ScoringFlags,
    json: Json = False,
    out: Annotated[Path | None, out_flag("Write each item's log-probabilities to this .jsonl file.")] = None,
) -> None:
    """Measure accuracy on multiple choice, minimal pairs or preference pairs.

    Example: ppl choose gpt2 arc.parquet --out items.jsonl
    """
    with report_errors():
        options = check_options(scoring)
        if inputs.text:
            raise PplError(
                "--text has no fields for the choices. Give a file, or standard input with --format jsonl."
            )
        source = read_source(
            files,
            inputs,
            options["distributed"],
            choices=choices,
            answer_field=answer_field,
            answers_from=answers_from,
        )
        save_items = prepare_item_writer(out, source.local_files) if out and is_printer(options) else None
        import_engine()
        found = ppl.Scorer(model, **options).choose(source, reference=reference)
        # If either the file or standard output fails, the other still gets the work.
        try:
            if save_items is not None:
                save_items(found.items)
        finally:
            if is_printer(options):
                summary.show(found, json)
