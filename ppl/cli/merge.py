"""`ppl merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import ppl
from ppl.cli.flags import Json, out_flag
from ppl.cli.messages import report_errors
from ppl.report.text import summary


def merge(
    runs: Annotated[list[str], Argument(help="The jobs' run folders, or patterns that match them.")],
    *,
    json: Json = False,
    out: Annotated[Path, out_flag("The folder for the merged run.")],
) -> None:
    """Make one run of those of several jobs. It needs no model and no text.

    Example: ppl merge 'jobs/*' --out run
    """
    with report_errors():
        summary.show(ppl.merge_runs(runs, out=out), json)
