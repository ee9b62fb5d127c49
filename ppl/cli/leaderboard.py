"""`ppl leaderboard`."""

from typing import Annotated

from typer import Argument

import ppl
from ppl.cli.flags import MODEL_HELP, InputFlags, OutputFlags, ScoringFlags, input_flag
from ppl.cli.gates import GateFlags
from ppl.cli.inputs import read_source
from ppl.cli.messages import report_errors
from ppl.cli.startup import check_options, import_engine, is_printer
from ppl.core.options import output_flag
from ppl.core.paths import user_path
from ppl.errors import PplError
from ppl.report.outputs import open_standard_output
from ppl.report.text import summary


def leaderboard(
    base: Annotated[str, Argument(help=f"{MODEL_HELP}, or a saved reference.")],
    models: Annotated[
        list[str] | None, Argument(help="The models to rank: also patterns, and name@revision.")
    ] = None,
    *,
    input: Annotated[
        list[str] | None, input_flag("A file, folder or pattern of text. Repeat it for more.", aliases=["-i"])
    ] = None,
    inputs: InputFlags,
    scoring: ScoringFlags,
    outputs: OutputFlags,
    markdown: Annotated[bool, output_flag("Print tables for a model card.")] = False,
    csv: Annotated[bool, output_flag("Print a row of CSV for each model.")] = False,
    gates: GateFlags,
) -> None:
    """Rank many models against one base, which runs only once.

    With --out, a later call scores only the new models.

    Example: ppl leaderboard gpt2 'quants/*.gguf' -i corpus.txt --out board
    """

    def show(board: "ppl.Leaderboard") -> None:
        if outputs.json:
            summary.print_json(board)
        else:
            text = board.to_markdown() if markdown else board.to_csv() if csv else f"{board}\n"
            with open_standard_output() as console:
                console.file.write(text)
        gates.enforce(filter(None, board.comparisons))
        if board.failures:
            raise PplError(f"Could not score {', '.join(board.failures)}. The other models are ranked.")

    with report_errors(outputs, show):
        if outputs.json + markdown + csv > 1:
            raise PplError("--json, --markdown and --csv each fill standard output. Give one of them.")
        gates.check_limits()
        names = [base, *(models or [])]
        if not (input or inputs.text or inputs.dataset):
            _refuse_a_text_among(names)
        options = check_options(scoring)
        source = read_source(input, inputs, options["distributed"], exclude=outputs.paths)
        import_engine()
        board = ppl.leaderboard(names, source, **outputs.keywords, **options)
        if is_printer(options):
            show(board)


def _refuse_a_text_among(models: list[str]) -> None:
    for name in models:
        if user_path(name).is_file() and not name.lower().endswith(".gguf"):
            raise PplError(f'"{name}" is taken for a model. If it is the text, give it as: -i {name}')
