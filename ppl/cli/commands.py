"""The app, and its list of commands. Each command has a file of its own."""

from typing import Annotated

from typer import Exit, Option, Typer

import ppl
from ppl.cli.choose import choose
from ppl.cli.compare import compare
from ppl.cli.filter import filter_rows
from ppl.cli.flags import StrictCommand
from ppl.cli.leaderboard import leaderboard
from ppl.cli.lm_eval import lm_eval
from ppl.cli.score import score
from ppl.cli.words import words
from ppl.report.standard_output import reserve_standard_output

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def about(version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False) -> None:
    """Measure a language model's perplexity, without a tokens × vocabulary matrix."""
    if version:
        print(f"fused-ppl {ppl.__version__}")
        raise Exit


for name, command in {
    "score": score,
    "compare": compare,
    "leaderboard": leaderboard,
    "choose": choose,
    "filter": filter_rows,
    "words": words,
}.items():
    app.command(name, cls=StrictCommand)(reserve_standard_output()(command))
app.command(
    "lm-eval",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(lm_eval)
