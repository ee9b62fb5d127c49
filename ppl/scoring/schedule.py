"""Decide how a run reads some windows: which share a pass, which share a prefix, and in what batches."""

from dataclasses import astuple, dataclass, replace
from itertools import compress

import numpy as np

from ppl.errors import option, warn
from ppl.model.cache import ACTIVATIONS, CacheSize
from ppl.model.prefill import CacheFault
from ppl.scoring.batching import pass_tokens
from ppl.scoring.prefixes import Prefix, SortedInputs, same_inputs
from ppl.scoring.run import Run
from ppl.scoring.scheduler import ForwardPass, Scheduler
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


def schedule(run: Run, table: WindowTable, windows: np.ndarray, header: np.ndarray | None) -> Schedule:
    """`header` is a prefix that the models still hold in their caches."""
    models = run.running
    scheduler = Scheduler(
        table.lengths,
        run.budget,
        min((pass_tokens(it.device, it.dtype, it.matrix_size) for it in models), default=0),
        [switch for model in models for switch in model.rope_switches],
        min(
            [
                run.budget.prefill_tokens,
                *(model.longest_batched if model.can_batch else 0 for model in models),
            ]
        ),
    )
    inputs = same_inputs(table, windows) if run.shares_prefixes else {}
    repeated = (same for same in inputs.values() if len(same) > 1)
    twins = {some[0]: some for same in repeated for some in _twin_groups(run, table, same)}
    windows = np.setdiff1d(
        windows, [twin for same in twins.values() for twin in same[1:]], assume_unique=True
    )
    whole = Schedule(list(scheduler.passes([Prefix(0, -1, windows=windows.tolist())])), twins)
    if not (models and run.budget.may_keep_prefixes):
        return whole
    longest = min(model.prefiller.longest for model in models)
    is_short = (table.lengths[[same[0] for same in inputs.values()]] <= longest).tolist()
    sources = {input: same[0] for input, same in compress(inputs.items(), is_short)}
    # A few-shot header is usually still there from the chunk before.
    held = b"" if header is None else header.astype(np.int32).tobytes()
    has_header = held and len(sources) == len(windows) and all(input.startswith(held) for input in sources)
    scored = table.stop - table.first_target
    for source, same in twins.items():
        scored[source] = scored[same].sum()
    scheduler = replace(
        scheduler,
        scored=scored,
        longest_packed=min(model.prefiller.longest_packed for model in models) if sources else 0,
        inputs=SortedInputs.of(sources),
    )
    passes, saving = _sharing(run, scheduler, windows, len(held) // 4 if has_header else 0, whole.passes)
    return Schedule(passes, twins, saving)


def _sharing(
    run: Run, scheduler: Scheduler, windows: np.ndarray, start: int, whole: list[ForwardPass]
) -> tuple[list[ForwardPass], float]:
    """Passes that share prefixes, and what they save, if they beat `whole`. The first `start` tokens are read."""
    inputs, total = scheduler.inputs, int(scheduler.lengths[windows].sum())
    # Most texts share next to nothing, and this shows it without a tree.
    if start + inputs.shared.sum() < _LEAST_SHARED * total:
        return whole, 0
    tree, lengths = inputs.tree(scheduler.lengths), scheduler.lengths[inputs.windows]
    saving = (start + int(lengths.sum()) - tree.work) / total
    tree.windows += np.setdiff1d(windows, inputs.windows, assume_unique=True).tolist()
    without = _cost(whole, scheduler)
    # Where most is shared, later chunks and calls will repay the checks even if this one does not.
    checks = 0 if saving >= _LARGE_SAVING else _cost_of_checks(run, int(lengths.max()), scheduler.pass_tokens)
    most, level = min(_MOST_COST * without, without - checks), int(start > 0)
    passes = list(scheduler.passes([tree], level, start))
    if _cost(passes, scheduler) < most and any(each.level for each in passes):
        # Caches leave less room for a batch, which makes more passes. Their size is known only from a check.
        try:
            sizes = [astuple(model.prefiller.size()) for model in run.running]
        except CacheFault as fault:
            warn_of_lost_saving(fault, saving)
            return whole, 0
        cache = CacheSize(*map(sum, zip(*sizes, strict=True)))
        passes = list(
            replace(scheduler, cache=cache).passes([tree], level, start, cache.kept(0, start) * level)
        )
    return (passes, saving) if _cost(passes, scheduler) < most else (whole, 0)


def warn_of_lost_saving(fault: CacheFault, saving: float) -> None:
    if saving >= _LARGE_SAVING:
        warn(
            f"{fault}. Each input is read whole, which gives the right figures more slowly. "
            f"Use {option('share_prefixes', False)} to do so without this warning."
        )


def _twin_groups(run: Run, table: WindowTable, same: list[int]) -> list[list[int]]:
    """Each scored token takes a copy of its state to the head, so a row stands for only so many windows."""
    room = int(table.lengths[same[0]])
    # On the logits path, a state is as wide as the vocabulary.
    if run.budget.may_keep_prefixes and all(model.can_batch for model in run.running):
        room *= ACTIVATIONS
    size = max(room // int((table.stop[same] - table.first_target[same]).max()), 1)
    return [same[start : start + size] for start in range(0, len(same), size)]


def _cost(passes: list[ForwardPass], scheduler: Scheduler) -> float:
    return sum(each.cost(scheduler.pass_tokens) for each in passes)


def _cost_of_checks(run: Run, longest: int, one_pass: int) -> int:
    is_checked = all(model.prefiller.is_checked(longest) for model in run.running)
    return 0 if is_checked else longest + _CHECK_PASSES * one_pass
