"""The one scoring loop: windows in, a row of figures for each scored token out."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppl.errors import PplError, is_out_of_memory, option, warn
from ppl.model.continuing import CacheFault, PackingFault
from ppl.model.mass import log_mass
from ppl.model.paths import figures_by_model
from ppl.model.placement import free_cached_memory
from ppl.model.spot_checks import DeviceFigures
from ppl.model.stored import Model
from ppl.model.transfers import to_device
from ppl.scoring.bodies import Batch, Body
from ppl.scoring.figures import Figures
from ppl.scoring.passes import Pass
from ppl.scoring.plans import plan, warn_of_lost_saving
from ppl.scoring.team import Team
from ppl.scoring.track import Track
from ppl.scoring.window_table import WindowTable

# Figures stay on the device for this long, so that the host does not wait for each batch.
_FETCH_SECONDS = 1.0
# If a piece this short does not fit, it is the cache that is too large.
_LEAST_PIECE = 16

# Given each scored token's window and the hidden states of the models that ran, it gives those of all the models.
States = Callable[[np.ndarray, list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class _Launched:
    """A batch that the device may still be working on."""

    targets: dict[str, np.ndarray]
    by_model: list[DeviceFigures]


def score_windows(
    track: Track,
    bodies: list[Body],
    table: WindowTable,
    windows: np.ndarray,
    team: Team,
    states: States | None = None,
) -> Iterator[Figures]:
    """The figures of these windows of the table, about a second's worth at a time.

    `states` reads or saves a reference's hidden states.
    """
    launched: list[_Launched] = []
    fetched_at = time.monotonic()
    for batch in _batches(track, bodies, table, windows, team, states):
        launched.append(batch)
        if time.monotonic() - fetched_at >= _FETCH_SECONDS:
            yield _fetch(track, table, launched)
            launched, fetched_at = [], time.monotonic()
    if launched:
        yield _fetch(track, table, launched)


def _batches(
    track: Track,
    bodies: list[Body],
    table: WindowTable,
    windows: np.ndarray,
    team: Team,
    states: States | None,
) -> Iterator[_Launched]:
    """When memory runs out or a model's cache fails, the windows that are left get a new plan."""
    is_left = np.zeros(len(table), bool)
    is_left[windows] = True
    while is_left.any():
        planned = None
        try:
            chosen = plan(track, table, np.flatnonzero(is_left), bodies[0].header if bodies else None)
            for planned in chosen.passes:
                team.before_batch()
                if planned.is_prefix:
                    inputs = table.inputs(planned.sources, planned.stop)
                    for body in bodies:
                        body.read_prefixes(Batch(planned, inputs, np.full(len(inputs), planned.stop)))
                else:
                    batch = _launch(track, table, bodies, planned, chosen.twins, states)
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
            if not team.may_retry:
                raise PplError(
                    f"Out of memory on a sharded model. Use a smaller {option('batch_tokens')}."
                ) from error
        # Outside the handler, so that the traceback no longer holds the batch's tensors.
        for body in bodies:
            body.forget()
        _use_less_memory(track, planned)


def _use_less_memory(track: Track, failed: Pass | None) -> None:
    """Halve the batch. With one row left, keep no prefixes, and at last read the row in pieces."""
    batcher = track.batcher
    if failed is None or failed.level or failed.is_prefix or failed.rows is not None:
        batcher.budget = max(batcher.budget // 2, 1)
        batcher.may_keep_prefixes = failed is not None and len(failed.sources) > 1 and batcher.budget > 1
        change = f"batches of {batcher.budget} tokens" if batcher.may_keep_prefixes else "no shared prefixes"
    elif len(failed.sources) > 1:
        batcher.budget = len(failed.sources) * failed.stop // 2
        change = f"batches of {batcher.budget} tokens"
    else:
        piece = (min(batcher.piece, failed.stop) + 1) // 2
        if piece < _LEAST_PIECE or any(failed.stop > model.continuer.longest for model in track.running):
            raise _window_too_large(track, failed.stop + 1)
        batcher.piece, batcher.budget, batcher.may_keep_prefixes = piece, min(batcher.budget, piece), False
        change = f"each window in pieces of {piece} tokens"
    free_cached_memory()
    warn(f"Out of memory; going on with {change}.")


def _window_too_large(track: Track, tokens: int) -> PplError:
    fault = next(filter(None, (model.continuer.fault for model in track.running)), None)
    no_pieces = f" It cannot be read in pieces, since {fault.rstrip('.')}." if fault else ""
    return PplError(
        f"Out of memory on a single window of {tokens} tokens.{no_pieces} Use a smaller {option('window')}, "
        f"a 16-bit {option('dtype')}, or {option('device_map', 'auto')} to spread the model."
    )


def _launch(
    track: Track,
    table: WindowTable,
    bodies: list[Body],
    planned: Pass,
    twins: dict[int, list[int]],
    states: States | None,
) -> _Launched:
    by_row = [twins.get(source, [source]) for source in planned.sources.tolist()]
    inputs, targets = table.inputs(planned.sources), table.targets(np.concatenate(by_row))
    is_new_window = np.diff(targets["window"], prepend=-1) != 0
    row = np.repeat(np.arange(len(by_row)), [len(windows) for windows in by_row])[is_new_window.cumsum() - 1]
    tokens = to_device(targets["token"], track.models[-1].device)
    # Position i predicts token i + 1, so a target with n tokens of context reads position n - 1.
    batch = Batch.of(planned, inputs, table.lengths[planned.sources])
    rows = [body.scored_rows(batch, row, targets["context"] - 1) for body in bodies]
    if states is not None:
        rows = states(targets["window"], rows)
    paths = [model.path for model in track.models]
    by_model = figures_by_model(paths, rows, tokens, track.statistics)
    if track.word_starts is not None:
        for figures, path, own in zip(by_model, paths, rows, strict=True):
            figures["word_start_mass"] = log_mass(path, own, track.word_starts, tokens, figures["logprob"])
    return _Launched(targets, by_model)


def _fetch(track: Track, table: WindowTable, launched: list[_Launched]) -> Figures:
    figures = _on_host(launched)
    for model, is_nan in zip(track.models, np.isnan(figures["nll"]).T, strict=True):
        if is_nan.any():
            raise _not_a_number(model, table, figures.take(is_nan).in_text_order())
    return figures


def _on_host(launched: list[_Launched]) -> Figures:
    """Each column is joined on its device, and comes over in one copy."""
    by_model = list(zip(*(batch.by_model for batch in launched), strict=True))
    columns = {
        name: np.stack([torch.cat([it[name] for it in own]).cpu().numpy() for own in by_model], 1)
        for name in by_model[0][0]
    }
    targets = {name: np.concatenate([it.targets[name] for it in launched]) for name in launched[0].targets}
    nll = 0.0 - columns.pop("logprob").astype(np.float64)
    return Figures(targets | columns | {"nll": nll, "squares": np.square(nll)})


def _not_a_number(model: Model, table: WindowTable, bad: Figures) -> PplError:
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
