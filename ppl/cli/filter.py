"""`ppl filter`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import ppl
from ppl.cli.flags import Json, out_flag
from ppl.cli.messages import report_errors
from ppl.core.options import Flag, output_flag
from ppl.report.text import summary


def filter_rows(
    run: Annotated[Path, Argument(help="The folder of a run that `ppl score` saved.")],
    files: Annotated[list[str], Argument(help="The files that it scored.")],
    *,
    keep: Annotated[str | None, Flag("The percentiles to keep, as in 20:80.", metavar="LOW:HIGH")] = None,
    keep_values: Annotated[str | None, Flag("Or the scores to keep.", metavar="LOW:HIGH")] = None,
    measure: Annotated[
        str | None,
        Flag("perplexity (the default; loss with --minus), loss, bits-per-byte, or a metric of the run."),
    ] = None,
    minus: Annotated[Path | None, Flag("Subtract each row's score in this other run.")] = None,
    group_by: Annotated[
        list[str] | None, Flag("Take the percentiles within each value of this column, or of: file.")
    ] = None,
    min_tokens: Annotated[int | None, Flag("First drop the rows with fewer scored tokens.")] = None,
    field: Annotated[str | None, Flag("The column that holds what was scored. Default: the run's.")] = None,
    add_scores: Annotated[
        bool, output_flag("Write each row's scores into it. --keep is then optional.")
    ] = False,
    score_prefix: Annotated[str, output_flag("Put this before the names of the added fields.")] = "",
    json: Json = False,
    out: Annotated[Path, out_flag("The folder for the kept rows.")],
) -> None:
    """Keep the rows whose saved scores lie in a range. It needs no model.

    Example: ppl filter run corpus.jsonl --keep 20:80 --out kept
    """
    with report_errors():
        filtered = ppl.filter_rows(
            run,
            *files,
            out=out,
            keep=keep,
            keep_values=keep_values,
            measure=measure,
            minus=minus,
            group_by=group_by,
            min_tokens=min_tokens,
            field=field,
            add_scores=add_scores,
            score_prefix=score_prefix,
        )
        if json:
            summary.print_json(filtered)
        else:
            summary.print_tables([summary.tabulate_filtered(filtered, out)])
