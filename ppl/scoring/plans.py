"""Decide how a track reads some windows: which share a pass, which share a prefix, and in what batches."""

import warnings
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

import numpy as np

from ppl.errors import PplWarning, option
from ppl.model.cache import ACTIVATIONS, CacheSize
from ppl.model.continuing import CacheFault
from ppl.scoring.batching import pass_tokens
from ppl.scoring.passes import Pass, Planner
from ppl.scoring.prefixes import Prefix, prefix_tree, same_inputs
from ppl.scoring.track import Track
from ppl.scoring.window_table import WindowTable

# The checks of a model's cache take about this many passes, besides one real input.
_CHECK_PASSES = 9
# Costs are estimates, so sharing must promise to take no more than this share of the time.
_MOST_COST = 0.85
_LARGE_SAVING = 0.5


@dataclass(frozen=True)
class Plan:
    """The passes that score some windows."""

    passes: Iterator[Pass]
    # For a source, the windows that have its very input. They take one pass, on any model.
    twins: dict[int, list[int]]
    # The share of the tokens that prefixes save.
    saving: float = 0


def plan(track: Track, table: WindowTable, windows: np.ndarray) -> Plan:
    models = track.running
    planner = Planner(
        table.lengths,
        track.batcher,
        pass_tokens(track.models[-1].device),
        [switch for model in models for switch in model.rope_switches],
        min([track.batcher.piece, *(model.longest_batched if model.can_batch else 0 for model in models)]),
    )
    inputs = same_inputs(table, windows) if track.shares_prefixes else {}
    twins = {some[0]: some for same in inputs.values() for some in _twin_groups(track, table, same)}
    windows = np.setdiff1d(
        windows, [twin for same in twins.values() for twin in same[1:]], assume_unique=True
    )
    longest = (
        min((model.continuer.longest for model in models), default=0)
        if track.batcher.may_keep_prefixes
        else 0
    )
    sources = {input: same[0] for input, same in inputs.items() if table.lengths[same[0]] <= longest}
    tree, lengths = prefix_tree(sources), table.lengths[list(sources.values())]
    whole = Prefix(0, -1, windows=windows.tolist())
    if tree.longer:
        saving = (int(lengths.sum()) - tree.work) / int(table.lengths[windows].sum())
        tree.windows += np.setdiff1d(windows, list(sources.values()), assume_unique=True).tolist()
        # Where most is shared, later units and calls will repay the checks even if this one does not.
        checks = (
            0 if saving >= _LARGE_SAVING else _cost_of_checks(track, int(lengths.max()), planner.pass_tokens)
        )
        with_sharing, without = planner.cost(tree), planner.cost(whole)
        if with_sharing < min(_MOST_COST * without, without - checks):
            return Plan(_sharing_passes(track, planner, tree), twins, saving)
    return Plan(planner.passes([whole]), twins)


def warn_of_lost_saving(fault: CacheFault, lost: Plan) -> None:
    if lost.saving >= _LARGE_SAVING:
        warnings.warn(
            f"{fault}. Each input is read whole, which gives the right figures more slowly. "
            f"Use {option('share_prefixes', False)} to do so without this warning.",
            PplWarning,
            stacklevel=1,
        )


def _twin_groups(track: Track, table: WindowTable, same: list[int]) -> list[list[int]]:
    """Each scored token takes a copy of its state to the head, so a row stands for only so many windows."""
    if len(same) == 1:
        return []
    room = int(table.lengths[same[0]])
    # On the logits path, a state is as wide as the vocabulary.
    if track.batcher.may_keep_prefixes and all(model.can_batch for model in track.running):
        room *= ACTIVATIONS
    size = max(room // int((table.stop[same] - table.first_target[same]).max()), 1)
    return [same[start : start + size] for start in range(0, len(same), size)]


def _sharing_passes(track: Track, planner: Planner, tree: Prefix) -> Iterator[Pass]:
    sizes = [astuple(model.continuer.size()) for model in track.running]
    yield from replace(planner, cache=CacheSize(*map(sum, zip(*sizes, strict=True)))).passes([tree])


def _cost_of_checks(track: Track, longest: int, one_pass: int) -> int:
    is_checked = all(model.continuer.is_checked(longest) for model in track.running)
    return 0 if is_checked else longest + _CHECK_PASSES * one_pass
