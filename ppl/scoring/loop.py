"""The one scoring loop: windows in, a row for each scored token out."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppl.errors import PplError, PplWarning
from ppl.model.causal import CausalModel
from ppl.model.checks import is_out_of_memory
from ppl.model.paths import Figures, paired_figures
from ppl.scoring.batching import Batcher, default_batch_tokens
from ppl.scoring.figures import Scores
from ppl.scoring.window_table import Plan

# Figures stay on the device for this long, so that the host does not wait for each batch.
_FETCH_SECONDS = 1.0


@dataclass(frozen=True)
class _Launched:
    columns: dict[str, np.ndarray]
    figures: Figures


class Loop:
    """Scores windows with one model, or with a base model beside it."""

    def __init__(self, model: CausalModel, batch_tokens: int | None, base: CausalModel | None = None) -> None:
        self._model, self._base = model, base
        self.models = [model] if base is None else [base, model]
        self._batcher = Batcher(batch_tokens or default_batch_tokens(model.device))

    def refresh(self) -> None:
        for model in self.models:
            model.refresh()
        self._batcher.switches = [switch for model in self.models for switch in model.rope_switches]

    def check(self, plan: Plan) -> None:
        for model in self.models:
            plan.check_ids(model.readable, model.path.width)

    def score_all(self, plan: Plan, statistics: bool = False) -> Scores:
        fetches = self.score(plan, np.arange(len(plan)), statistics)
        return Scores.concatenate([scores for fetch in fetches for scores in fetch]).in_text_order()

    def score(self, plan: Plan, windows: np.ndarray, statistics: bool) -> Iterator[list[Scores]]:
        """The scores of these windows, one table a batch, about once a second."""
        self.check(plan)
        launched: list[_Launched] = []
        fetched_at = time.monotonic()
        for batch in self._batches(plan, windows, statistics):
            launched.append(batch)
            if time.monotonic() - fetched_at >= _FETCH_SECONDS:
                yield [self._fetch(plan, batch) for batch in launched]
                launched, fetched_at = [], time.monotonic()
        yield [self._fetch(plan, batch) for batch in launched]

    def _batches(self, plan: Plan, windows: np.ndarray, statistics: bool) -> Iterator[_Launched]:
        # Longest first: little padding, and a batch that is too large shows at once.
        windows = windows[np.lexsort((plan.source[windows], -plan.lengths[windows]))]
        is_first = np.diff(plan.source[windows], prepend=-1) != 0
        firsts = np.append(np.flatnonzero(is_first), len(windows))
        lengths = plan.lengths[windows[is_first]]
        done = 0
        while done < len(lengths):
            count = self._batcher.take(lengths[done:]) if all(model.batches for model in self.models) else 1
            members = slice(firsts[done], firsts[done + count])
            try:
                batch = self._launch(plan, windows[members], is_first[members], statistics)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                yield batch
                done += count
                continue
            # Outside the handler, so that the traceback no longer holds the batch's tensors.
            self._halve(count, int(lengths[done]))

    def _halve(self, count: int, width: int) -> None:
        if count == 1:
            raise PplError(
                f"Out of memory on a single window of {width + 1} tokens. Use a smaller --window, "
                "a 16-bit --dtype, or --device-map auto to spread the model."
            )
        self._batcher.budget = count * width // 2
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        warnings.warn(
            f"Out of memory; going on with batches of {self._batcher.budget} tokens.",
            PplWarning,
            stacklevel=2,
        )

    def _launch(self, plan: Plan, windows: np.ndarray, is_first: np.ndarray, statistics: bool) -> _Launched:
        inputs = plan.inputs(windows[is_first])
        columns = plan.targets(windows)
        starts_window = np.diff(columns["window"], prepend=-1) != 0
        input_row = (is_first.cumsum() - 1)[starts_window.cumsum() - 1]
        # Position i predicts token i + 1, so a target with n tokens of context reads position n - 1.
        places = np.stack([input_row, columns["context"] - 1])
        targets = _to_device(columns["token"], self._model.device)
        rows = _rows(self._model, inputs, places)
        if self._base is None:
            return _Launched(columns, self._model.path.figures(rows, targets, statistics))
        base_rows = _rows(self._base, inputs, places)
        figures = paired_figures(self._base.path, base_rows, self._model.path, rows, targets)
        if statistics:
            for prefix, model, states in (("base_", self._base, base_rows), ("", self._model, rows)):
                own = model.path.figures(states, targets, statistics)
                figures |= {prefix + name: own[name] for name in ("entropy", "rank")}
        return _Launched(columns, figures)

    def _fetch(self, plan: Plan, batch: _Launched) -> Scores:
        columns = batch.columns | {name: figure.cpu().numpy() for name, figure in batch.figures.items()}
        for prefix, model in zip(("", "base_"), reversed(self.models), strict=False):
            nll = columns[prefix + "nll"] = 0.0 - columns.pop(prefix + "logprob").astype(np.float64)
            if np.isnan(nll).any():
                raise _not_a_number(
                    model, plan, Scores(columns | {"nll": nll}).take(np.isnan(nll)).in_text_order()
                )
        if "argmax" in columns:
            columns["misses"] = columns["argmax"] != columns["token"]
        return Scores(columns | {"squares": np.square(columns["nll"])})


def _rows(model: CausalModel, inputs: np.ndarray, places: np.ndarray) -> Tensor:
    """Only the rows that are scored go on to the head."""
    states = model.path.states(_to_device(inputs, model.device))
    row, position = _to_device(places, states.device)
    return states[row, position]


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for all the work that is queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _not_a_number(model: CausalModel, plan: Plan, bad: Scores) -> PplError:
    document = plan.documents[plan.owner[bad["window"][0]]]
    wider = {"float16": "--dtype bfloat16 or float32", "bfloat16": "--dtype float32"}.get(model.dtype)
    advice = (
        f"Use a wider dtype: {wider}." if wider else "No dtype is wider than float32, so check its weights."
    )
    return PplError(
        f"{model.name} gave NaN in {document.name} at position {bad['position'][0]}, in {model.dtype}. {advice}"
    )
