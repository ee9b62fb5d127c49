"""`ppl words`."""

from collections import deque
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ppl
from ppl.cli.flags import InputFlags, OutputFlags, ScoringFlags, with_flag_groups
from ppl.cli.inputs import source_of
from ppl.cli.messages import reported
from ppl.cli.shared import MODEL_HELP, Files, import_engine, options_of, prints
from ppl.errors import PplError, naming_flags
from ppl.report.word_table import word_table


@with_flag_groups
def words(
    model: Annotated[str, Argument(help=f"{MODEL_HELP}.", show_default=False)],
    files: Files = None,
    *,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A .tsv, .csv or .parquet file. Default: TSV on standard output.",
            show_default=False,
        ),
    ] = None,
    bow_correction: Annotated[
        bool,
        Option(
            "--bow-correction", help="Count the space between two words with the first, whose end it marks."
        ),
    ] = False,
    inputs: InputFlags,
    scoring: ScoringFlags,
) -> None:
    """Give each word's surprisal, as a table."""
    with reported(), naming_flags():
        options = options_of(scoring)
        if inputs.group_by:
            raise PplError(
                "Words are not added up by group. Leave out --group-by, or give each row's field with --id-field."
            )
        source = source_of(files or [], inputs, OutputFlags(), options["distributed"])
        write = word_table(output, source.local_files) if prints(options) else None
        import_engine()
        scores = ppl.Scorer(model, scoring.tokenizer, **options).words(source, bow_correction=bow_correction)
        if write is not None:
            write(scores)
        else:
            # The other processes of a team score their share, and write nothing.
            deque(scores, maxlen=0)
