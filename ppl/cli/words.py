"""`ppl words`."""

from collections import deque
from pathlib import Path
from typing import Annotated

import ppl
from ppl.cli.flags import Files, InputFlags, Model, ScoringFlags, out_flag
from ppl.cli.inputs import read_source
from ppl.cli.messages import report_errors
from ppl.cli.startup import check_options, import_engine, is_printer
from ppl.core.options import Flag
from ppl.errors import PplError
from ppl.report.text.rows import prepare_word_writer


def words(
    model: Model,
    files: Files = None,
    *,
    bow_correction: Annotated[
        bool, Flag("Count a space with the word before it, whose end it marks.")
    ] = False,
    inputs: InputFlags,
    scoring: ScoringFlags,
    out: Annotated[Path | None, out_flag("A .tsv, .csv or .parquet file. Default: print TSV.")] = None,
) -> None:
    """Give each word's surprisal, as a table.

    Example: ppl words gpt2 sentences.txt --lines --out words.csv
    """
    with report_errors():
        options = check_options(scoring)
        if inputs.group_by:
            raise PplError(
                "Words are not added up by group. Leave out --group-by, or give each row's field with --id-field."
            )
        source = read_source(files, inputs, options["distributed"])
        write = prepare_word_writer(out, source.local_files) if is_printer(options) else None
        import_engine()
        scores = ppl.Scorer(model, **options).words(source, bow_correction=bow_correction)
        if write is not None:
            write(scores)
        else:
            # The other ranks score their windows, and write nothing.
            deque(scores, maxlen=0)
