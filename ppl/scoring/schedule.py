"""Decide how a run reads some windows: which share a pass, which share a prefix, and in what batches."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ppl.errors import option, warn
from ppl.model.batches import ForwardPass
from ppl.model.cache import ACTIVATIONS
from ppl.model.engine import BatchLimits
from ppl.model.prefill import CacheFault
from ppl.scoring.prefixes import Prefix, SortedInputs, same_inputs
from ppl.scoring.run import Run
from ppl.scoring.scheduler import Scheduler
from ppl.scoring.window_table import WindowTable

# The checks of a model's cache take about this many passes, besides one real input.
_CHECK_PASSES = 9
# Costs are estimates, so sharing must promise to take no more than this share of the time.
_MOST_COST = 0.85
_LEAST_SHARED, _LARGE_SAVING = 0.1, 0.5


@dataclass(frozen=True)
class Schedule:
    """The passes that score some windows."""

    passes: list[ForwardPass]
    # For a source, the windows that have its very input. They take one pass, on any model.
    twins: dict[int, list[int]]
    # The share of the tokens that prefixes save.
    saving: float = 0


def schedule(run: Run, table: WindowTable, windows: np.ndarray) -> Schedule:
    limits, budget = BatchLimits.of(run.engines), run.budget
    longest_batched = min(budget.prefill_tokens, limits.longest_batched)
    scheduler = Scheduler(table.lengths, budget, limits.pass_tokens, limits.rope_switches, longest_batched)
    inputs = same_inputs(table, windows) if run.shares_prefixes else {}
    repeated = (same for same in inputs.values() if len(same) > 1)
    # With the logits for a head, a hidden state is as wide as the vocabulary, and such a model is never batched.
    copies = ACTIVATIONS if budget.may_keep_prefixes and limits.longest_batched else 1
    twins = {some[0]: some for same in repeated for some in _twin_groups(table, same, copies)}
    windows = np.setdiff1d(
        windows, [twin for same in twins.values() for twin in same[1:]], assume_unique=True
    )
    whole = Schedule(list(scheduler.passes([Prefix(0, -1, windows=windows.tolist())])), twins)
    is_short = (table.lengths[[same[0] for same in inputs.values()]] <= limits.longest_cached).tolist()
    sources = {input: same[0] for input, same in compress(inputs.items(), is_short)}
    if not (sources and budget.may_keep_prefixes):
        return whole
    # A few-shot header is usually still there from the chunk before.
    held = b"" if limits.cached_prefix is None else limits.cached_prefix.astype(np.int32).tobytes()
    has_header = held and len(sources) == len(windows) and all(input.startswith(held) for input in sources)
    scored = table.stop - table.first_target
    for source, same in twins.items():
        scored[source] = scored[same].sum()
    scheduler = replace(
        scheduler, scored=scored, longest_packed=limits.longest_packed, inputs=SortedInputs.of(sources)
    )
    passes, saving = _sharing(limits, scheduler, windows, len(held) // 4 if has_header else 0, whole.passes)
    return Schedule(passes, twins, saving)


def _sharing(
    limits: BatchLimits, scheduler: Scheduler, windows: np.ndarray, start: int, whole: list[ForwardPass]
) -> tuple[list[ForwardPass], float]:
    """Passes that share prefixes, and what they save, if they beat `whole`. The first `start` tokens are read."""
    inputs, total = scheduler.inputs, int(scheduler.lengths[windows].sum())
    # Most texts share next to nothing, and this shows it without a tree.
    if start + inputs.shared.sum() < _LEAST_SHARED * total:
        return whole, 0
    tree, lengths = inputs.tree(scheduler.lengths), scheduler.lengths[inputs.windows]
    saving = (start + int(lengths.sum()) - tree.work) / total
    tree.windows += np.setdiff1d(windows, inputs.windows, assume_unique=True).tolist()
    without = scheduler.cost(whole)
    # Where most is shared, later chunks and calls will repay the checks even if this one does not.
    is_free = saving >= _LARGE_SAVING or lengths.max() <= limits.longest_checked
    checks = 0 if is_free else int(lengths.max()) + _CHECK_PASSES * limits.pass_tokens
    most, level = min(_MOST_COST * without, without - checks), int(start > 0)
    passes = list(scheduler.passes([tree], level, start))
    if scheduler.cost(passes) < most and any(each.level for each in passes):
        # Caches leave less room for a batch, which makes more passes. Their size is known only from a check.
        try:
            cache = limits.cache_size()
        except CacheFault as fault:
            warn_of_lost_saving(fault, saving)
            return whole, 0
        passes = list(
            replace(scheduler, cache=cache).passes([tree], level, start, cache.kept(0, start) * level)
        )
    return (passes, saving) if scheduler.cost(passes) < most else (whole, 0)


def warn_of_lost_saving(fault: CacheFault, saving: float) -> None:
    if saving >= _LARGE_SAVING:
        warn(
            f"{fault}. Each input is read whole, which gives the right scores more slowly. "
            f"Use {option('share_prefixes', False)} to do so without this warning."
        )


def _twin_groups(table: WindowTable, same: list[int], copies: int) -> list[list[int]]:
    """Group identical windows. Each scored token takes a copy of its state to the head, up to `copies`."""
    room = int(table.lengths[same[0]]) * copies
    size = max(room // int((table.stop[same] - table.first_target[same]).max()), 1)
    return [same[start : start + size] for start in range(0, len(same), size)]
