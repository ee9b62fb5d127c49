"""Rank many models against one base, or open a saved leaderboard."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppl.analysis.leaderboard_rows import MEASURES
from ppl.api.board_scoring import BoardScoring
from ppl.api.model_lists import list_models, model_specs
from ppl.api.running import Location
from ppl.api.saved_boards import rank_saved
from ppl.checkpoints.locating import is_name
from ppl.core.options import Options
from ppl.core.processes import is_first_process
from ppl.errors import PplError, option
from ppl.ranking import Leaderboard
from ppl.report.outputs import PageFile, check_outputs
from ppl.scoring.processes import join_processes
from ppl.storage import files
from ppl.storage.board import SavedBoard
from ppl.storage.manifest import named_folder
from ppl.storage.overwriting import LEADERBOARD, is_saved_leaderboard


def leaderboard(
    models: Any,
    texts: Any = None,
    *,
    tokenizer: Any = None,
    out: Location | None = None,
    html: Location | None = None,
    rank_by: str | None = None,
    noise_floor: bool = False,
    kl: bool | None = None,
    by_position: bool = False,
    **options: Any,
) -> Leaderboard:
    """Rank `models` against the first of them, with one in memory at a time. With `out`, only new ones are scored.

    A saved leaderboard's folder may stand for its base and for `out`. Without `texts`, it is only read.
    """
    settings = Options.parse(options)
    if rank_by not in (None, *MEASURES):
        raise PplError(f"Unknown {option('rank_by')} {rank_by!r}. Choose one of {', '.join(MEASURES)}.")
    models = models if isinstance(models, Mapping) else list_models(models)
    named = _find_named_board(models, out)
    out = named or out
    if texts is None and (named is None or len(models) > 1 or noise_floor):
        raise PplError("Scoring a model needs the text. Only a saved leaderboard, named alone, needs none.")
    folder = check_outputs(texts, out, LEADERBOARD, html)
    earlier = None if folder is None else SavedBoard.read(folder)
    if named and earlier is None:
        raise PplError(f'The leaderboard in "{named}" has no finished row. Run its command again.')
    kl = _settle_kl(kl, rank_by, earlier, folder)
    rank_by = rank_by or (earlier.rank_by if earlier else None)
    page = None if html is None else PageFile(html, folder)
    if texts is None and named and earlier:
        board = rank_saved(
            named, replace(earlier, rank_by=rank_by, by_position=by_position or earlier.by_position)
        )
    else:
        if named and earlier:
            models[0] = earlier.base_name or str(named / files.BASE)
        base, *others = model_specs(models, settings, folder, least=1 if noise_floor or named else 2)
        if named and earlier and earlier.base_name:
            base = replace(
                base, label=earlier.base.model, options=replace(settings, revision=earlier.base_revision)
            )
        with _temporary_folder(settings.distributed) if folder is None else nullcontext(folder) as work:
            base = replace(base, tokenizer=tokenizer)
            scoring = BoardScoring(work, folder is None, base, others, texts, options, kl, noise_floor)
            board = scoring.leaderboard(rank_by, by_position)
    if page is not None and is_first_process(settings.distributed):
        # Imported late: matplotlib would slow every start.
        from ppl.report.html.leaderboard import render_leaderboard

        is_empty = not (any(board.comparisons) or board.noise_floor)
        page.save(render_leaderboard(board), board, is_empty)
    return board


def _find_named_board(models: Any, out: Location | None) -> Path | None:
    """The folder of the saved leaderboard that stands in the base's place, if one does."""
    if isinstance(models, Mapping) or not (models and is_name(models[0]) and is_saved_leaderboard(models[0])):
        return None
    folder = named_folder(models[0])
    if out is not None and named_folder(out).resolve() != folder.resolve():
        raise PplError(
            f'"{folder}" is a saved leaderboard, and new rows are saved in it. Leave {option("out")} out.'
        )
    return folder


def _settle_kl(kl: bool | None, rank_by: str | None, earlier: SavedBoard | None, folder: Path | None) -> bool:
    if earlier and kl not in (None, earlier.kl):
        raise PplError(
            f'The leaderboard in "{folder}" was saved {"with" if earlier.kl else "without"} KL. '
            f"Leave {option('kl', kl)} out, or choose another {option('out')} folder."
        )
    kl = earlier.kl if earlier else kl is None or bool(kl)
    if rank_by == "kl" and not kl:
        raise PplError(f"{option('rank_by', 'kl')} needs the KL, which {option('kl', False)} leaves out.")
    return kl


@contextmanager
def _temporary_folder(distributed: bool) -> Iterator[Path]:
    """A folder that all processes share. Each deletes it, since one that stops late may write there again."""
    with ExitStack() as stack:
        with join_processes(distributed) as processes:
            own = stack.enter_context(files.temporary(Path(tempfile.mkdtemp(prefix="ppl-"))))
            shared = stack.enter_context(files.temporary(processes.gather(own)[0]))
        yield shared
