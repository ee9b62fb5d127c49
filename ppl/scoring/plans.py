"""Decide how a track reads some windows: which share a pass, which share a prefix, and in what batches."""

from dataclasses import astuple, dataclass, replace
from itertools import compress

import numpy as np

from ppl.errors import option, warn
from ppl.model.cache import ACTIVATIONS, CacheSize
from ppl.model.continuing import CacheFault
from ppl.scoring.batching import pass_tokens
from ppl.scoring.passes import Pass, Planner
from ppl.scoring.prefixes import Prefix, SortedInputs, same_inputs
from ppl.scoring.track import Track
from ppl.scoring.window_table import WindowTable

# The checks of a model's cache take about this many passes, besides one real input.
_CHECK_PASSES = 9
# Costs are estimates, so sharing must promise to take no more than this share of the time.
_MOST_COST = 0.85
_LEAST_SHARED, _LARGE_SAVING = 0.1, 0.5


@dataclass(frozen=True)
class Plan:
    """The passes that score some windows."""

    passes: list[Pass]
    # For a source, the windows that have its very input. They take one pass, on any model.
    twins: dict[int, list[int]]
    # The share of the tokens that prefixes save.
    saving: float = 0


def plan(track: Track, table: WindowTable, windows: np.ndarray, header: np.ndarray | None) -> Plan:
    """`header` is a prefix that the models still hold in their caches."""
    models = track.running
    planner = Planner(
        table.lengths,
        track.batcher,
        min((pass_tokens(it.device, it.dtype, it.matrix_size) for it in models), default=0),
        [switch for model in models for switch in model.rope_switches],
        min([track.batcher.piece, *(model.longest_batched if model.can_batch else 0 for model in models)]),
    )
    inputs = same_inputs(table, windows) if track.shares_prefixes else {}
    repeated = (same for same in inputs.values() if len(same) > 1)
    twins = {some[0]: some for same in repeated for some in _twin_groups(track, table, same)}
    windows = np.setdiff1d(
        windows, [twin for same in twins.values() for twin in same[1:]], assume_unique=True
    )
    whole = Plan(list(planner.passes([Prefix(0, -1, windows=windows.tolist())])), twins)
    if not (models and track.batcher.may_keep_prefixes):
        return whole
    longest = min(model.continuer.longest for model in models)
    is_short = (table.lengths[[same[0] for same in inputs.values()]] <= longest).tolist()
    sources = {input: same[0] for input, same in compress(inputs.items(), is_short)}
    # A few-shot header is usually still there from the unit before.
    held = b"" if header is None else header.astype(np.int32).tobytes()
    has_header = held and len(sources) == len(windows) and all(input.startswith(held) for input in sources)
    scored = table.stop - table.first_target
    for source, same in twins.items():
        scored[source] = scored[same].sum()
    planner = replace(
        planner,
        scored=scored,
        longest_packed=min(model.continuer.longest_packed for model in models) if sources else 0,
        inputs=SortedInputs.of(sources),
    )
    passes, saving = _sharing(track, planner, windows, len(held) // 4 if has_header else 0, whole.passes)
    return Plan(passes, twins, saving)


def _sharing(
    track: Track, planner: Planner, windows: np.ndarray, start: int, whole: list[Pass]
) -> tuple[list[Pass], float]:
    """Passes that share prefixes, and what they save, if they beat `whole`. The first `start` tokens are read."""
    inputs, total = planner.inputs, int(planner.lengths[windows].sum())
    # Most texts share next to nothing, and this shows it without a tree.
    if start + inputs.shared.sum() < _LEAST_SHARED * total:
        return whole, 0
    tree, lengths = inputs.tree(planner.lengths), planner.lengths[inputs.windows]
    saving = (start + int(lengths.sum()) - tree.work) / total
    tree.windows += np.setdiff1d(windows, inputs.windows, assume_unique=True).tolist()
    without = _cost(whole, planner)
    # Where most is shared, later units and calls will repay the checks even if this one does not.
    checks = 0 if saving >= _LARGE_SAVING else _cost_of_checks(track, int(lengths.max()), planner.pass_tokens)
    most, level = min(_MOST_COST * without, without - checks), int(start > 0)
    passes = list(planner.passes([tree], level, start))
    if _cost(passes, planner) < most and any(each.level for each in passes):
        # Caches leave less room for a batch, which makes more passes. Their size is known only from a check.
        try:
            sizes = [astuple(model.continuer.size()) for model in track.running]
        except CacheFault as fault:
            warn_of_lost_saving(fault, saving)
            return whole, 0
        cache = CacheSize(*map(sum, zip(*sizes, strict=True)))
        passes = list(
            replace(planner, cache=cache).passes([tree], level, start, cache.kept(0, start) * level)
        )
    return (passes, saving) if _cost(passes, planner) < most else (whole, 0)


def warn_of_lost_saving(fault: CacheFault, saving: float) -> None:
    if saving >= _LARGE_SAVING:
        warn(
            f"{fault}. Each input is read whole, which gives the right figures more slowly. "
            f"Use {option('share_prefixes', False)} to do so without this warning."
        )


def _twin_groups(track: Track, table: WindowTable, same: list[int]) -> list[list[int]]:
    """Each scored token takes a copy of its state to the head, so a row stands for only so many windows."""
    room = int(table.lengths[same[0]])
    # On the logits path, a state is as wide as the vocabulary.
    if track.batcher.may_keep_prefixes and all(model.can_batch for model in track.running):
        room *= ACTIVATIONS
    size = max(room // int((table.stop[same] - table.first_target[same]).max()), 1)
    return [same[start : start + size] for start in range(0, len(same), size)]


def _cost(passes: list[Pass], planner: Planner) -> float:
    return sum(each.cost(planner.pass_tokens) for each in passes)


def _cost_of_checks(track: Track, longest: int, one_pass: int) -> int:
    is_checked = all(model.continuer.is_checked(longest) for model in track.running)
    return 0 if is_checked else longest + _CHECK_PASSES * one_pass
