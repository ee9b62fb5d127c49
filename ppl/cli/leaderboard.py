"""`ppl leaderboard`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ppl
from ppl.cli import summary
from ppl.cli.flags import InputFlags, OutputFlags, ScoringFlags, output_flag, with_flag_groups
from ppl.cli.gates import GateFlags
from ppl.cli.inputs import source_of
from ppl.cli.messages import reported
from ppl.cli.shared import MODEL_HELP, import_engine, options_of, prints
from ppl.core.paths import user_path
from ppl.errors import PplError, naming_flags


@with_flag_groups
def leaderboard(
    base: Annotated[str, Argument(help=f"{MODEL_HELP}, or a saved reference.", show_default=False)],
    models: Annotated[
        list[str] | None,
        Argument(help="The models to rank: also patterns, and name@revision.", show_default=False),
    ] = None,
    *,
    files: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            help="A file, folder or pattern of text. Repeat it for more.",
            rich_help_panel="Input",
        ),
    ] = None,
    inputs: InputFlags,
    scoring: ScoringFlags,
    json: Annotated[bool, output_flag("--json", help="Print every figure as JSON.")] = False,
    markdown: Annotated[bool, output_flag("--markdown", help="Print tables for a model card.")] = False,
    csv: Annotated[bool, output_flag("--csv", help="Print a row of CSV for each model.")] = False,
    out: Annotated[
        Path | None, output_flag(help="Keep the work here, so that a later call scores only new models.")
    ] = None,
    html: Annotated[Path | None, output_flag(help="Write a page with the tables and a plot.")] = None,
    gates: GateFlags,
) -> None:
    """Rank many models against one base, which runs only once."""
    outputs = OutputFlags(json=json, out=out, html=html)

    def show(board: "ppl.Leaderboard") -> None:
        form = board.to_markdown() if markdown else board.to_csv() if csv else str(board)
        summary.show_lines(board, [], json, after=form.splitlines())
        gates.enforce(filter(None, board.comparisons))
        if board.failures:
            raise PplError(f"Could not score {', '.join(board.failures)}. The other models are ranked.")

    with reported(outputs, show), naming_flags():
        if json + markdown + csv > 1:
            raise PplError("--json, --markdown and --csv each fill standard output. Give one of them.")
        gates.check_limits()
        names = [base, *(models or [])]
        if not (files or inputs.text or inputs.dataset):
            _refuse_a_text_among(names)
        options = options_of(scoring)
        source = source_of(files or [], inputs, outputs, options["distributed"])
        import_engine()
        board = ppl.leaderboard(names, source, tokenizer=scoring.tokenizer, out=out, html=html, **options)
        if prints(options):
            show(board)


def _refuse_a_text_among(models: list[str]) -> None:
    for name in models:
        if user_path(name).is_file() and not name.lower().endswith(".gguf"):
            raise PplError(f'"{name}" is taken for a model. If it is the text, give it as: -i {name}')
