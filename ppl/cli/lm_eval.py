"""`ppl lm-eval`."""

from typer import Context

from ppl.cli.messages import reported
from ppl.errors import PplError


def lm_eval(context: Context) -> None:
    """Run lm-eval's own command line, with the model `fused` registered."""
    with reported():
        try:
            from ppl.compat.lm_eval import main
        except ImportError as error:
            raise PplError(str(error)) from error
        main(context.args)
