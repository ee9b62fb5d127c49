"""`ppl leaderboard`."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

import ppl
from ppl.cli.flags import MODEL_HELP, InputFlags, OutputFlags, ScoringFlags, get_given, input_flag
from ppl.cli.gates import GateFlags
from ppl.cli.inputs import read_source
from ppl.cli.messages import report_errors
from ppl.cli.startup import check_options, import_engine, is_printer
from ppl.core.options import Flag, output_flag
from ppl.core.paths import user_path
from ppl.errors import PplError, option
from ppl.inputs.rows import refuse_shard
from ppl.report.outputs import open_standard_output
from ppl.report.text import summary
from ppl.storage.overwriting import is_saved_leaderboard

_ranking_flag = partial(Flag, section="Ranking")


@dataclass(frozen=True)
class RankingFlags:
    """What a leaderboard measures, and how it ranks."""

    rank_by: Annotated[str | None, _ranking_flag("kl or perplexity. Default: kl for quantized copies.")] = (
        None
    )
    noise_floor: Annotated[bool, _ranking_flag("Add a row for the base itself in bfloat16.")] = False
    kl: Annotated[bool | None, _ranking_flag("Without KL, no hidden states are stored.")] = None
    by_position: Annotated[bool, _ranking_flag("Give the KL by the length of context.")] = False


def leaderboard(
    base: Annotated[str, Argument(help=f"{MODEL_HELP}, a saved reference, or a saved leaderboard.")],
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
    ranking: RankingFlags,
    markdown: Annotated[bool, output_flag("Print tables for a model card.")] = False,
    csv: Annotated[bool, output_flag("Print a row of CSV for each model.")] = False,
    gates: GateFlags,
) -> None:
    """Rank many models against one base, which runs only once.

    With --out, a later call adds models, and the folder's name alone prints the board again.

    Example: ppl leaderboard gpt2 'quants/*.gguf' -i corpus.txt --out board
    """

    def show(board: "ppl.Leaderboard") -> None:
        if outputs.json:
            summary.print_json(board)
        else:
            text = board.to_markdown() if markdown else board.to_csv() if csv else f"{board}\n"
            with open_standard_output() as console:
                console.file.write(text)
        gates.enforce(filter(None, board.comparisons[: len(board.comparisons) - board.kept]))
        if board.failures:
            raise PplError(f"Could not score {', '.join(board.failures)}. The other models are ranked.")

    with report_errors(outputs, show):
        if outputs.json + markdown + csv > 1:
            raise PplError("--json, --markdown and --csv each fill standard output. Give one of them.")
        gates.check_limits()
        names = [base, *(models or [])]
        has_text, is_saved = bool(input or inputs.text or inputs.dataset), is_saved_leaderboard(base)
        if not has_text:
            _refuse_a_text_among(names)
        if gates.max_kl is not None and ranking.kl is False:
            raise PplError("--max-kl needs the KL, which --no-kl leaves out. Use --max-ratio.")
        options, source = check_options(scoring), None
        if has_text or models or not is_saved:
            if not (has_text or models or ranking.noise_floor):
                raise PplError(
                    f'"{base}" holds no saved leaderboard. To make one, name a base, at least one model and a text: '
                    "ppl leaderboard BASE MODEL... -i FILE"
                )
            excluded = [*outputs.paths, *[user_path(base)] * is_saved]
            inputs = _with_saved_groups(inputs, base if is_saved else outputs.out)
            source = read_source(input, inputs, options["distributed"], exclude=excluded)
            refuse_shard(source)
        elif unused := sorted((get_given(inputs) | get_given(scoring)).keys() - {"progress"}):
            raise PplError(f"{option(unused[0])} does not apply to a saved leaderboard. Leave it out.")
        import_engine()
        board = ppl.leaderboard(names, source, **asdict(ranking), **outputs.keywords, **options)
        if is_printer(options):
            show(board)


def _with_saved_groups(inputs: InputFlags, folder: str | Path | None) -> InputFlags:
    if inputs.group_by or inputs.text or folder is None or not is_saved_leaderboard(folder):
        return inputs
    # Imported late: it would slow every start.
    from ppl.storage.board import SavedBoard

    saved = SavedBoard.read(user_path(folder))
    return replace(inputs, group_by=list(saved.group_by)) if saved and saved.group_by else inputs


def _refuse_a_text_among(models: list[str]) -> None:
    for name in models:
        if user_path(name).is_file() and not name.lower().endswith(".gguf"):
            raise PplError(f'"{name}" is taken for a model. If it is the text, give it as: -i {name}')
