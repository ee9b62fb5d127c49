"""A leaderboard in sentences: what it found, and what a reader must know of its rows."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ppl.analysis.leaderboard_rows import NEAR_RATIO, LeaderboardRow, Ranking
from ppl.report.characters import make_printable
from ppl.report.notation import format_count, format_number
from ppl.results.values import binary_units

_MOST_PAIRS = 12
_MOST_ALIKE = 3
_NEAR = f"{NEAR_RATIO - 1:.0%}"


def state_verdict(board: Ranking) -> list[str]:
    """The printable sentences that say which model to take, and how sure that is."""
    models = [row for row in board.rows if row.rank and row.comparison]
    if not models:
        return []
    parts = (
        _name_best(board, models[0]),
        _name_smallest(board),
        _explain_floor(board, models),
        _name_ties(board),
    )
    return [make_printable(part) for part in parts if part]


def name_measure(board: Ranking) -> str:
    if board.rank_by == "kl":
        return "mean KL"
    return "bits per byte" if any(row.is_by_byte for row in board.rows) else "perplexity"


def list_notes(board: Ranking, with_errors: bool = True) -> Iterator[str]:
    """The printable sentences on rows that are unlike the others. An error may hold any local path."""
    if by_byte := next((row.comparison for row in board.rows if row.is_by_byte), None):
        bits = format_number(by_byte.base.bits_per_byte, 5)
        rule = "All are ranked by their bits per byte less the base's on the same bytes."
        yield (
            "A model with another tokenizer has its ratio per byte, and no KL. "
            f"{'So it has no rank.' if board.rank_by == 'kl' else rule} On every byte, the base has {bits}."
        )
    for field in board.group_by:
        pairs = ((row.model, row.comparison) for row in board.rows if row.comparison)
        if names := [name for name, pair in pairs if field not in (pair.groups or ())]:
            yield make_printable(
                f"The groups by {field} leave out what was scored without them: {', '.join(names)}."
            )
    for row in board.rows:
        if row.error is not None:
            yield make_printable(
                f"{row.model} failed: {row.error}" if with_errors else f"{row.model} could not be scored."
            )


def list_warnings(board: Ranking) -> list[str]:
    """The rows' distinct warnings, made printable. One that many models have under their own names is given once."""
    kinds: dict[str, dict[str, None]] = defaultdict(dict)
    names = "|".join(map(re.escape, sorted((row.model for row in board.rows), key=len, reverse=True)))
    for warning in (warning for row in board.rows for warning in row.warnings):
        kinds[re.sub(names, "", warning)][warning] = None
    listed = []
    for first, *alike in kinds.values():
        more = f"{first} The same holds for {len(alike)} more models."
        listed += [first, *alike] if len(alike) < _MOST_ALIKE else [more]
    return list(map(make_printable, listed))


def lacks_intervals(board: Ranking) -> bool:
    """Whether the text is too short for any. A token of probability 0 takes an interval away too."""
    pairs = [row.comparison for row in board.rows if row.comparison]
    finite = [pair for pair in pairs if math.isfinite(pair.log_ratio)]
    return bool(finite) and not any(pair.ratio_interval for pair in finite)


def _name_best(board: Ranking, best: LeaderboardRow) -> str:
    assert best.comparison is not None
    if board.rank_by == "kl":
        return f"{best.model} is closest to the base, with a mean KL of {format_number(best.kl, 3)}."
    measure = "byte perplexity" if best.is_by_byte else "perplexity"
    change = f"{_describe_change(best.comparison.ratio)} the base's"
    if best.rank == 1:
        return f"{best.model} ranks first: its {measure} is {change}."
    return f"The base ranks first. Next is {best.model}, whose {measure} is {change}."


def _describe_change(ratio: float) -> str:
    if ratio == 1 or math.isnan(ratio):
        return "equal to"
    if ratio >= 2:
        return f"{format_number(ratio, 3)} times"
    return f"{format_number(100 * abs(ratio - 1), 2)}% {'above' if ratio > 1 else 'below'}"


def _name_smallest(board: Ranking) -> str | None:
    if not compares_sizes(board):
        return None
    row = board.smallest_near_base
    if not (row and row.comparison and (size := row.comparison.other.model_bytes)):
        # An adapter, a live model or one with another tokenizer may be near.
        is_any_near = any(
            it.rank and it.comparison and it.comparison.ratio <= NEAR_RATIO for it in board.rows
        )
        which = "Of the models that can be compared by size, none" if is_any_near else "No model"
        return f"{which} is within {_NEAR} of the base's perplexity."
    share = f" ({size / board.base.model_bytes:.0%} of the base's size)" if board.base.model_bytes else ""
    words = (
        f"The smallest model within {_NEAR} of the base's perplexity is {row.model}, at {binary_units(size)}{share}: "
        f"its perplexity is {_describe_change(row.comparison.ratio)} the base's."
    )
    if (interval := row.comparison.ratio_interval) and interval[1] > NEAR_RATIO:
        words += f" Its interval reaches {_describe_change(interval[1])}, so more text could change that."
    return words


def compares_sizes(board: Ranking) -> bool:
    """Whether size tells the models apart. It does not for the checkpoints of one run."""
    sizes = {row.result.model_bytes for row in board.sized_rows if row.result and row.comparison}
    return len(sizes) > 1 or (bool(sizes) and board.rank_by == "kl")


def _explain_floor(board: Ranking, models: Sequence[LeaderboardRow]) -> str | None:
    if (floor := board.noise_floor) is None:
        return None
    start = "Merely running the base in bfloat16 gives"
    if not floor.kl:
        return f"{start} a perplexity {_describe_change(floor.ratio)} the base's."
    words = f"{start} a mean KL of {format_number(floor.kl, 3)}"
    kls = [(row.kl, row.model) for row in models if row.kl is not None]
    if kls:
        kl, model = min(kls)
        words += f", and {model} has {format_number(kl / floor.kl, 2)} times that"
    return words + "."


def _name_ties(board: Ranking) -> str:
    rule, ties = f"By the paired 95% interval of the {name_measure(board)}", board.ties
    if not ties:
        return f"{rule}, every model can be told from every other."
    if lacks_intervals(board):
        return "The text is too short to tell any models apart: an interval needs about 5 KB."
    count = sum(row.rank is not None for row in board.rows)
    if count > 2 and len(ties) == math.comb(count, 2):
        return f"{rule}, none of the models can be told apart."
    named = [f"{first} and {second}" for first, second in ties[:_MOST_PAIRS]]
    if len(ties) > _MOST_PAIRS:
        named.append(f"and {format_count(len(ties) - _MOST_PAIRS, 'more pair')}, which the ranking lists")
    these = "this pair" if len(ties) == 1 else "these pairs"
    return f"{rule}, {these} cannot be told apart: {'; '.join(named)}." + " Every other pair can." * (
        count > 2
    )
