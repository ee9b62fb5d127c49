"""The one scoring loop: windows in, a row of figures for each scored token out."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppl.errors import PplError, PplWarning, is_out_of_memory, option
from ppl.model.causal import CausalModel
from ppl.model.paths import figures_by_model
from ppl.model.spot_checks import DeviceFigures
from ppl.scoring.batching import Batcher
from ppl.scoring.figures import Figures, run_starts
from ppl.scoring.team import Team
from ppl.scoring.track import Track
from ppl.scoring.window_table import WindowTable

# Figures stay on the device for this long, so that the host does not wait for each batch.
_FETCH_SECONDS = 1.0


@dataclass(frozen=True)
class _Launched:
    """A batch that the device may still be working on."""

    targets: dict[str, np.ndarray]
    by_model: list[DeviceFigures]


def score_windows(track: Track, table: WindowTable, windows: np.ndarray, team: Team) -> Iterator[Figures]:
    """The figures of these windows of the table, about a second's worth at a time."""
    launched: list[_Launched] = []
    fetched_at = time.monotonic()
    for batch in _batches(track, table, windows, team):
        launched.append(batch)
        if time.monotonic() - fetched_at >= _FETCH_SECONDS:
            yield _fetch(track, table, launched)
            launched, fetched_at = [], time.monotonic()
    if launched:
        yield _fetch(track, table, launched)


def _batches(track: Track, table: WindowTable, windows: np.ndarray, team: Team) -> Iterator[_Launched]:
    # A window's source is the window whose forward pass it reads.
    sources = table.first_with_same_input(windows) if track.shares_inputs else windows
    # Longest first: there is little padding, and a batch that is too large fails at once.
    order = np.lexsort((sources, -table.lengths[windows]))
    windows, sources = windows[order], sources[order]
    starts = np.append(run_starts(sources), len(windows))
    lengths = table.lengths[sources[starts[:-1]]]
    switches = [switch for model in track.models for switch in model.rope_switches]
    longest = min(model.longest_batched if model.can_batch else 0 for model in track.models)
    done = 0
    while done < len(lengths):
        count = track.batcher.take(lengths[done:], switches) if lengths[done] <= longest else 1
        members = slice(starts[done], starts[done + count])
        team.before_batch()
        try:
            batch = _launch(track, table, windows[members], sources[members])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if not team.may_retry:
                raise PplError(
                    f"Out of memory on a sharded model. Use a smaller {option('batch_tokens')}."
                ) from error
        else:
            yield batch
            done += count
            continue
        # Outside the handler, so that the traceback no longer holds the batch's tensors.
        _halve(track.batcher, count, int(lengths[done]))


def _halve(batcher: Batcher, count: int, width: int) -> None:
    if count == 1:
        raise PplError(
            f"Out of memory on a single window of {width + 1} tokens. Use a smaller {option('window')}, "
            f"a 16-bit {option('dtype')}, or {option('device_map', 'auto')} to spread the model."
        )
    batcher.budget = count * width // 2
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    warnings.warn(
        f"Out of memory; going on with batches of {batcher.budget} tokens.", PplWarning, stacklevel=2
    )


def _launch(track: Track, table: WindowTable, windows: np.ndarray, sources: np.ndarray) -> _Launched:
    is_new_input = np.diff(sources, prepend=-1) != 0
    inputs, targets = table.inputs(sources[is_new_input]), table.targets(windows)
    is_new_window = np.diff(targets["window"], prepend=-1) != 0
    input_row = (is_new_input.cumsum() - 1)[is_new_window.cumsum() - 1]
    # Position i predicts token i + 1, so a target with n tokens of context reads position n - 1.
    places = np.stack([input_row, targets["context"] - 1])
    tokens = _to_device(targets["token"], track.models[-1].device)
    rows = [_scored_rows(model, inputs, places) for model in track.models]
    paths = [model.path for model in track.models]
    return _Launched(targets, figures_by_model(paths, rows, tokens, track.statistics))


def _scored_rows(model: CausalModel, inputs: np.ndarray, places: np.ndarray) -> Tensor:
    """Run the model's body. Only the rows that are scored go on to the head."""
    states = model.path.states(_to_device(inputs, model.device))
    row, position = _to_device(places, states.device)
    return states[row, position]


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for all the work that is queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _fetch(track: Track, table: WindowTable, launched: list[_Launched]) -> Figures:
    figures = Figures.concatenate([_on_host(batch) for batch in launched])
    for model, is_nan in zip(track.models, np.isnan(figures["nll"]).T, strict=True):
        if is_nan.any():
            raise _not_a_number(model, table, figures.take(is_nan).in_text_order())
    return figures


def _on_host(batch: _Launched) -> Figures:
    columns = {
        name: np.stack([own[name].cpu().numpy() for own in batch.by_model], 1) for name in batch.by_model[0]
    }
    nll = 0.0 - columns.pop("logprob").astype(np.float64)
    return Figures(batch.targets | columns | {"nll": nll, "squares": np.square(nll)})


def _not_a_number(model: CausalModel, table: WindowTable, bad: Figures) -> PplError:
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
