"""`ppl words`."""

from collections import deque
from pathlib import Path
from typing import Annotated

import ppl
from ppl.cli.flags import Files, InputFlags, Model, ScoringFlags, input_flag, out_flag
from ppl.cli.inputs import read_source
from ppl.cli.messages import report_errors
from ppl.cli.startup import check_options, import_engine, is_printer
from ppl.core.options import Flag
from ppl.errors import PplError
from ppl.inputs.word_rows import refuse_single_words
from ppl.report.text.rows import prepare_word_writer


def words(
    model: Model,
    files: Files = None,
    *,
    bow_correction: Annotated[
        bool, Flag("Count a space with the word before it, whose end it marks.")
    ] = False,
    join_by: Annotated[
        str | None, input_flag("Each row is a word, and neighbours with one value in this column are a text.")
    ] = None,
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
        if inputs.text and join_by:
            raise PplError("--join-by is for tables, not for --text. Leave it out.")
        source = read_source(files, inputs, options["distributed"], join_by=join_by)
        write = prepare_word_writer(out, source) if is_printer(options) else None
        source = refuse_single_words(source)
        import_engine()
        scores = ppl.Scorer(model, **options).words(source, bow_correction=bow_correction)
        if write is not None:
            write(scores)
        else:
            # The other ranks score their windows, and write nothing.
            deque(scores, maxlen=0)
