"""`ppl filter`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ppl
from ppl.cli import summary
from ppl.cli.messages import reported
from ppl.errors import naming_flags
from ppl.report.notation import counted
from ppl.results import Filtered


def filter_rows(
    run: Annotated[Path, Argument(help="The --out folder of `ppl score`.", show_default=False)],
    files: Annotated[list[str], Argument(help="The files that it scored.", show_default=False)],
    out: Annotated[Path, Option("--out", "-o", help="The folder for the kept rows.", show_default=False)],
    keep: Annotated[
        str | None, Option(metavar="LOW:HIGH", help="The percentiles to keep, as in 20:80.")
    ] = None,
    keep_values: Annotated[str | None, Option(metavar="LOW:HIGH", help="Or the scores to keep.")] = None,
    measure: Annotated[
        str | None, Option(help="perplexity, loss or bits-per-byte. Default: perplexity; loss with --minus.")
    ] = None,
    minus: Annotated[Path | None, Option(help="Subtract each row's score in this other run.")] = None,
    group_by: Annotated[
        list[str] | None, Option(help="Take the percentiles within each value of this column, or of: file.")
    ] = None,
    min_tokens: Annotated[int, Option(help="First drop the rows with fewer scored tokens.")] = 1,
    field: Annotated[
        str | None, Option(help="The column that holds what was scored. Default: the run's.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the counts as JSON.")] = False,
) -> None:
    """Keep the rows whose saved scores lie in a range. It needs no model."""
    with reported(), naming_flags():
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
        )
        summary.show_lines(filtered, _lines(filtered, out), json)


def _lines(filtered: Filtered, out: Path) -> Iterator[summary.Line]:
    for label, kept, count in (
        ("Rows kept", filtered.kept_rows, filtered.rows),
        ("Tokens kept", filtered.kept_tokens, filtered.tokens),
    ):
        yield label, f"{kept:,} of {count:,} ({kept / count:.1%})"
    if filtered.unscored_rows:
        yield "Not considered", f"{counted(filtered.unscored_rows, 'row')} with no score or too few tokens"
    if filtered.kept_range is not None:
        yield "Scores kept", "{} from {:.6g} to {:.6g}".format(filtered.measure, *filtered.kept_range)
    yield "Written to", str(out)
