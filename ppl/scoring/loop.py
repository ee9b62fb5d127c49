"""The one scoring loop: windows in, a row of figures for each scored token out."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppl.errors import PplError, is_out_of_memory, option, warn
from ppl.model.heads import scores_by_model
from ppl.model.mass import log_mass
from ppl.model.placement import free_cached_memory
from ppl.model.prefill import CacheFault, PackingFault
from ppl.model.spot_checks import DeviceScores
from ppl.model.stored import Model
from ppl.model.transfers import to_device
from ppl.scoring.processes import Processes
from ppl.scoring.run import Run
from ppl.scoring.runner import Batch, ModelRunner
from ppl.scoring.schedule import schedule, warn_of_lost_saving
from ppl.scoring.scheduler import ForwardPass
from ppl.scoring.token_table import TokenTable
from ppl.scoring.window_table import WindowTable

# Figures stay on the device for this long, so that the host does not wait for each batch.
_FETCH_SECONDS = 1.0
# If a piece this short does not fit, it is the cache that is too large.
_LEAST_PREFILL_TOKENS = 16

# Given each scored token's window and the hidden states of the models that ran, it gives those of all the models.
States = Callable[[np.ndarray, list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class _Launched:
    """A batch that the device may still be working on."""

    targets: dict[str, np.ndarray]
    by_model: list[DeviceScores]


def score_windows(
    run: Run,
    runners: list[ModelRunner],
    table: WindowTable,
    windows: np.ndarray,
    processes: Processes,
    states: States | None = None,
) -> Iterator[TokenTable]:
    """The figures of these windows of the table, about a second's worth at a time.

    `states` reads or saves a reference's hidden states.
    """
    launched: list[_Launched] = []
    fetched_at = time.monotonic()
    for batch in _batches(run, runners, table, windows, processes, states):
        launched.append(batch)
        if time.monotonic() - fetched_at >= _FETCH_SECONDS:
            yield _fetch(run, table, launched)
            launched, fetched_at = [], time.monotonic()
    if launched:
        yield _fetch(run, table, launched)


def _batches(
    run: Run,
    runners: list[ModelRunner],
    table: WindowTable,
    windows: np.ndarray,
    processes: Processes,
    states: States | None,
) -> Iterator[_Launched]:
    """When memory runs out or a model's cache fails, the windows that are left get a new plan."""
    is_left = np.zeros(len(table), bool)
    is_left[windows] = True
    while is_left.any():
        forward_pass = None
        try:
            chosen = schedule(run, table, np.flatnonzero(is_left), runners[0].header if runners else None)
            for forward_pass in chosen.passes:
                processes.before_batch()
                if forward_pass.is_prefix:
                    inputs = table.inputs(forward_pass.sources, forward_pass.stop)
                    for runner in runners:
                        runner.read_prefixes(
                            Batch(forward_pass, inputs, np.full(len(inputs), forward_pass.stop))
                        )
                else:
                    batch = _launch(run, table, runners, forward_pass, chosen.twins, states)
                    is_left[batch.targets["window"]] = False
                    yield batch
            return
        except CacheFault as fault:
            warn_of_lost_saving(fault, chosen.saving)
            continue
        except PackingFault:
            continue
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if not processes.may_retry:
                raise PplError(
                    f"Out of memory on a sharded model. Use a smaller {option('batch_tokens')}."
                ) from error
        # Outside the handler, so that the traceback no longer holds the batch's tensors.
        for runner in runners:
            runner.forget()
        _use_less_memory(run, forward_pass)


def _use_less_memory(run: Run, failed: ForwardPass | None) -> None:
    """Halve the batch. With one row left, keep no prefixes, and at last read the row in pieces."""
    budget = run.budget
    if failed is None or failed.level or failed.is_prefix or failed.rows is not None:
        budget.tokens = max(budget.tokens // 2, 1)
        budget.may_keep_prefixes = failed is not None and len(failed.sources) > 1 and budget.tokens > 1
        change = f"batches of {budget.tokens} tokens" if budget.may_keep_prefixes else "no shared prefixes"
    elif len(failed.sources) > 1:
        budget.tokens = len(failed.sources) * failed.stop // 2
        change = f"batches of {budget.tokens} tokens"
    else:
        prefill_tokens = (min(budget.prefill_tokens, failed.stop) + 1) // 2
        if prefill_tokens < _LEAST_PREFILL_TOKENS or any(
            failed.stop > model.prefiller.longest for model in run.running
        ):
            raise _window_too_large(run, failed.stop + 1)
        budget.prefill_tokens, budget.tokens, budget.may_keep_prefixes = (
            prefill_tokens,
            min(budget.tokens, prefill_tokens),
            False,
        )
        change = f"each window in pieces of {prefill_tokens} tokens"
    free_cached_memory()
    warn(f"Out of memory; going on with {change}.")


def _window_too_large(run: Run, tokens: int) -> PplError:
    fault = next(filter(None, (model.prefiller.fault for model in run.running)), None)
    no_pieces = f" It cannot be read in pieces, since {fault.rstrip('.')}." if fault else ""
    return PplError(
        f"Out of memory on a single window of {tokens} tokens.{no_pieces} Use a smaller {option('window')}, "
        f"a 16-bit {option('dtype')}, or {option('device_map', 'auto')} to spread the model."
    )


def _launch(
    run: Run,
    table: WindowTable,
    runners: list[ModelRunner],
    forward_pass: ForwardPass,
    twins: dict[int, list[int]],
    states: States | None,
) -> _Launched:
    by_row = [twins.get(source, [source]) for source in forward_pass.sources.tolist()]
    inputs, targets = table.inputs(forward_pass.sources), table.targets(np.concatenate(by_row))
    is_new_window = np.diff(targets["window"], prepend=-1) != 0
    row = np.repeat(np.arange(len(by_row)), [len(windows) for windows in by_row])[is_new_window.cumsum() - 1]
    tokens = to_device(targets["token"], run.models[-1].device)
    # Position i predicts token i + 1, so a target with n tokens of context reads position n - 1.
    batch = Batch.of(forward_pass, inputs, table.lengths[forward_pass.sources])
    rows = [runner.scored_rows(batch, row, targets["context"] - 1) for runner in runners]
    if states is not None:
        rows = states(targets["window"], rows)
    paths = [model.path for model in run.models]
    by_model = scores_by_model(paths, rows, tokens, run.statistics)
    if run.word_starts is not None:
        for scores, path, own in zip(by_model, paths, rows, strict=True):
            scores["word_start_mass"] = log_mass(path, own, run.word_starts, tokens, scores["logprob"])
    return _Launched(targets, by_model)


def _fetch(run: Run, table: WindowTable, launched: list[_Launched]) -> TokenTable:
    scores = _on_host(launched)
    for model, is_nan in zip(run.models, np.isnan(scores["nll"]).T, strict=True):
        if is_nan.any():
            raise _not_a_number(model, table, scores.take(is_nan).in_text_order())
    return scores


def _on_host(launched: list[_Launched]) -> TokenTable:
    """Each column is joined on its device, and comes over in one copy."""
    by_model = list(zip(*(batch.by_model for batch in launched), strict=True))
    columns = {
        name: np.stack([torch.cat([it[name] for it in own]).cpu().numpy() for own in by_model], 1)
        for name in by_model[0][0]
    }
    targets = {name: np.concatenate([it.targets[name] for it in launched]) for name in launched[0].targets}
    nll = 0.0 - columns.pop("logprob").astype(np.float64)
    return TokenTable(targets | columns | {"nll": nll, "squares": np.square(nll)})


def _not_a_number(model: Model, table: WindowTable, bad: TokenTable) -> PplError:
    document = table.documents[table.owner[bad["window"][0]]]
    wider = {"float16": "bfloat16 or float32", "bfloat16": "float32"}.get(model.dtype)
    advice = (
        f"Set {option('dtype')} to {wider}."
        if wider
        else "No dtype is wider than float32, so check its weights."
    )
    return PplError(
        f"{model.name} gave NaN in {document.name} at position {bad['position'][0]}, in {model.dtype}. {advice}"
    )
