"""The typer app, and its list of verbs. Each of our own verbs has a file, and an example in its docstring."""

import io
import sys
from typing import Annotated

from typer import Context, Exit, Option, Typer

import ppl
from ppl.cli.choose import choose
from ppl.cli.compare import compare
from ppl.cli.filter import filter_rows
from ppl.cli.flags import StrictCommand, make_command
from ppl.cli.leaderboard import leaderboard
from ppl.cli.merge import merge
from ppl.cli.messages import report_errors
from ppl.cli.score import score
from ppl.cli.words import words
from ppl.errors import PplError

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def start(version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False) -> None:
    """Measure a language model's perplexity, without a tokens × vocabulary matrix."""
    if version:
        print(f"fused-ppl {ppl.__version__}")
        raise Exit


for name, command in {
    "score": make_command(score),
    "compare": make_command(compare, refused=("shard",)),
    "leaderboard": make_command(leaderboard, refused=("shard",)),
    "choose": make_command(choose, refused=("text", "field", "lines", "join", "last_turn")),
    "merge": make_command(merge),
    "filter": make_command(filter_rows),
    "words": make_command(words, refused=("group_by",)),
}.items():
    app.command(name, cls=StrictCommand)(command)


@app.command(
    "lm-eval",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def run_lm_eval(context: Context) -> None:
    """Run lm-eval's own command line, with the model `fused` registered."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its encoding may lack the arrows in lm-eval's table, as that of a redirect on Windows does.
        sys.stdout.reconfigure(errors="backslashreplace")
    with report_errors():
        try:
            from ppl.compat.lm_eval import main
        except ImportError as error:
            raise PplError(str(error)) from error
        main(context.args)
