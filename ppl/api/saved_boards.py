"""Make a `Leaderboard` of the runs in its folder. A call that has just scored them ends here too."""

from dataclasses import replace
from pathlib import Path

from ppl.analysis.differences import pair
from ppl.analysis.leaderboard_rows import Entry, LeaderboardRow, choose_measure, ranked
from ppl.ranking import Leaderboard
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.storage import files
from ppl.storage.board import RowFacts, SavedBoard, SavedRow
from ppl.storage.integrity import read_result
from ppl.storage.saved_result import saved_result
from ppl.storage.tables import read_blocks


def rank_saved(folder: Path, saved: SavedBoard, named: int | None = None) -> Leaderboard:
    """Rank the saved rows. The first `named` were asked for, and the others are kept from earlier calls."""
    entries = [_read_entry(folder, saved, row) for row in saved.rows]
    rows = [entry.board_row for entry in entries]
    with files.reading(folder / files.BOARD):
        stored = Result.from_dict(saved.base_result)
    # A comparison's base has the breakdowns of this call, which the reference may have been saved without.
    bases = (row.comparison.base for row in rows if row.comparison and not row.is_by_byte)
    fullest = max(bases, key=lambda each: bool(each.groups), default=stored)
    base = replace(fullest, model=saved.base.model, warnings=stored.warnings)
    entries.insert(0, Entry(LeaderboardRow(saved.base.model, base, is_local=saved.base.is_local)))
    rank_by = saved.rank_by or choose_measure(entries)
    return Leaderboard(
        base,
        ranked(entries, rank_by),
        rank_by,
        saved.text,
        saved.group_by,
        saved.last_turn,
        saved.private_folders,
        comparisons=[row.comparison for row in rows if not row.is_noise_floor],
        kept=0 if named is None else sum(not row.is_noise_floor for row in rows[named:]),
    )


def _read_entry(board_folder: Path, saved: SavedBoard, saved_row: SavedRow) -> Entry:
    row = LeaderboardRow(
        saved_row.model,
        error=saved_row.error,
        is_noise_floor=saved_row.is_noise_floor,
        is_local=saved_row.is_local,
    )
    if saved_row.folder is None:
        return Entry(row)
    folder = board_folder / files.MODELS / saved_row.folder
    facts = RowFacts.read(folder)
    if facts.base_run is None:
        sides = folder / files.SIDES[0], folder / files.SIDES[1]
        with files.reading(folder / files.RESULT):
            comparison = Comparison.from_dict(read_result(folder))
    else:
        sides = board_folder / facts.base_run, folder
        comparison = replace(_compare_alone(sides, facts.is_by_byte), has_other_ids=facts.has_other_ids)
    base, other = replace(comparison.base, model=saved.base.model), replace(comparison.other, model=row.model)
    if saved_row.digest not in (None, saved.base.digest):
        # Its text was divided into other groups.
        base, other = replace(base, groups=None), replace(other, groups=None)
        comparison = replace(comparison, groups=None)
    if not saved.by_position:
        base, other = replace(base, by_position=None), replace(other, by_position=None)
        comparison = replace(comparison, kl_by_position=None)
    row = replace(row, result=other, comparison=replace(comparison, base=base, other=other))
    blocks = read_blocks(sides[1]), read_blocks(sides[0]), read_blocks(sides[1], "kl")
    return Entry(replace(row, version=facts.version), *blocks, facts.has_base_shape)


def _compare_alone(folders: tuple[Path, Path], by_byte: bool) -> Comparison:
    """Compare two models that were each scored alone. Their groups have no sums by block, and so no intervals."""
    base, other = results = [saved_result(folder) for folder in folders]
    whole = pair(results, [read_blocks(folder) for folder in folders], by_byte)
    groups = {
        field: {
            value: Comparison(base.groups[field][value], result, None, whole.per)
            for value, result in by_value.items()
            if value in base.groups[field]
        }
        for field, by_value in (other.groups or {}).items()
        if base.groups and field in base.groups
    }
    shared = {field: (base.groups or {})[field] for field in groups}
    return replace(whole, base=replace(base, groups=shared or None), groups=groups or None)
