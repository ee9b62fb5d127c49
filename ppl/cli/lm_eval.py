"""`ppl lm-eval`."""

import io
import sys

from typer import Context

from ppl.cli.messages import reported
from ppl.errors import PplError


def lm_eval(context: Context) -> None:
    """Run lm-eval's own command line, with the model `fused` registered."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its encoding may lack the arrows in lm-eval's table, as that of a redirect on Windows does.
        sys.stdout.reconfigure(errors="backslashreplace")
    with reported():
        try:
            from ppl.compat.lm_eval import main
        except ImportError as error:
            raise PplError(str(error)) from error
        main(context.args)
