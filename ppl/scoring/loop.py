"""The scoring loop: it schedules some windows, runs the engines and their heads, and fetches the token table."""

import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppl.errors import PplError, is_out_of_memory, option, warn
from ppl.model.batches import Batch, ForwardPass, ScheduleFault
from ppl.model.engine import BatchLimits, Engine
from ppl.model.heads import scores_by_model
from ppl.model.placement import free_cached_memory, to_device
from ppl.model.prefill import CacheFault
from ppl.model.spot_checks import DeviceScores
from ppl.scoring.iterators import fan_out
from ppl.scoring.processes import Processes
from ppl.scoring.run import Run
from ppl.scoring.schedule import Schedule, schedule, warn_of_lost_saving
from ppl.scoring.token_table import STATISTICS, TokenTable
from ppl.scoring.window_table import WindowTable
from ppl.scoring.windows import Windows

# Scores stay on the device for this long, so that the host does not wait for each batch.
_FETCH_SECONDS = 1.0
# If chunked prefill with this few tokens does not fit, it is the KV cache that is too large.
_LEAST_PREFILL_TOKENS = 16

# Gets each scored token's window and the first engine's hidden states, as they are computed.
StatesSink = Callable[[np.ndarray, Tensor], None]
Targets = dict[str, np.ndarray]


@dataclass(frozen=True)
class _Launched:
    """A batch that the device may still be working on."""

    targets: Targets
    by_model: list[DeviceScores]


class Scoring:
    """Scores the windows of one run, and gives the token table the columns in `needs`."""

    def __init__(self, run: Run, needs: Collection[str], processes: Processes) -> None:
        self._run, self.needs, self._processes = run, needs, processes
        # The forward pass that was handed out last, which is the one that fails.
        self._latest: ForwardPass | None = None

    def __call__(self, windows: Windows, sink: StatesSink | None = None) -> Iterator[TokenTable]:
        """Score the windows that are still to do, and yield their tokens about once a second."""
        if windows.table is None:
            return
        launched: list[_Launched] = []
        fetched_at = time.monotonic()
        for batch in self._launch_all(windows.chunk.number, windows.table, windows.todo, sink):
            launched.append(batch)
            if time.monotonic() - fetched_at >= _FETCH_SECONDS:
                yield self._fetch(windows.table, launched)
                launched, fetched_at = [], time.monotonic()
        if launched:
            yield self._fetch(windows.table, launched)

    def _launch_all(
        self, chunk: int, table: WindowTable, todo: np.ndarray, sink: StatesSink | None
    ) -> Iterator[_Launched]:
        """Launch every pass. If memory runs out or a KV cache fails, the remaining windows get a new schedule."""
        is_left = np.zeros(len(table), bool)
        is_left[todo] = True
        while is_left.any():
            self._latest = None
            try:
                chosen = schedule(self._run, table, np.flatnonzero(is_left))
                for launched in self._launch(self._batches(chunk, table, chosen), sink):
                    is_left[launched.targets["window"]] = False
                    yield launched
                return
            except CacheFault as fault:
                warn_of_lost_saving(fault, chosen.saving)
                continue
            except ScheduleFault:
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not self._processes.may_retry:
                    raise PplError(
                        f"Out of memory on a sharded model. Use a smaller {option('batch_tokens')}."
                    ) from error
            # Outside the handler, so that the traceback no longer holds the batch's tensors.
            self._use_less_memory(self._latest)

    def _batches(self, chunk: int, table: WindowTable, chosen: Schedule) -> Iterator[tuple[Batch, Targets]]:
        for forward_pass in chosen.passes:
            self._latest, sources = forward_pass, forward_pass.sources
            self._processes.before_batch()
            if forward_pass.is_prefix:
                inputs, targets, rows = (
                    table.inputs(sources, forward_pass.stop),
                    table.targets(sources[:0]),
                    sources[:0],
                )
            else:
                by_row = [chosen.twins.get(source, [source]) for source in sources.tolist()]
                inputs, targets = table.inputs(sources), table.targets(np.concatenate(by_row))
                row_of_window = np.repeat(np.arange(len(by_row)), [len(windows) for windows in by_row])
                rows = row_of_window[(np.diff(targets["window"], prepend=-1) != 0).cumsum() - 1]
            lengths = np.minimum(table.lengths[sources], inputs.shape[1])
            # Position i predicts token i + 1, so a target with n tokens of context reads position n - 1.
            places = rows, targets["context"] - 1, targets["window"]
            yield (
                Batch(forward_pass, inputs, lengths, *places, chunk, self._run.budget.prefill_tokens),
                targets,
            )

    def _launch(
        self, batches: Iterator[tuple[Batch, Targets]], sink: StatesSink | None
    ) -> Iterator[_Launched]:
        engines = self._run.engines
        ours, *theirs = fan_out(batches, 1 + len(engines))
        with ExitStack() as stack:
            # If one engine fails, the other must drop its KV cache too.
            streams = [
                stack.enter_context(closing(_states(engine, own)))
                for engine, own in zip(engines, theirs, strict=True)
            ]
            for batch, targets in ours:
                states = [next(stream) for stream in streams]
                if not batch.forward_pass.is_prefix:
                    if sink is not None:
                        sink(batch.windows, states[0])
                    yield _Launched(targets, self._run_heads(states, targets["token"]))
                # They would stay on the device throughout the next forward pass.
                del states
            for stream in streams:
                next(stream, None)

    def _run_heads(self, states: list[Tensor], ids: np.ndarray) -> list[DeviceScores]:
        heads, targets = (
            [engine.head for engine in self._run.engines],
            to_device(ids, self._run.engines[-1].device),
        )
        variance = "variance" in self.needs
        statistics = variance or not STATISTICS.isdisjoint(self.needs)
        by_model = scores_by_model(heads, states, targets, statistics, variance)
        if "word_start_mass" in self.needs:
            for scores, head, own in zip(by_model, heads, states, strict=True):
                scores["word_start_mass"] = head.log_mass(
                    own, self._run.word_starts, targets, scores["logprob"]
                )
        return by_model

    def _use_less_memory(self, failed: ForwardPass | None) -> None:
        """Halve the batch. With one row left, keep no prefixes, and at last use chunked prefill."""
        budget = self._run.budget
        if failed is None or failed.level or failed.is_prefix or failed.rows is not None:
            budget.tokens = max(budget.tokens // 2, 1)
            budget.may_keep_prefixes = failed is not None and len(failed.sources) > 1 and budget.tokens > 1
            change = (
                f"batches of {budget.tokens} tokens" if budget.may_keep_prefixes else "no shared prefixes"
            )
        elif len(failed.sources) > 1:
            budget.tokens = len(failed.sources) * failed.stop // 2
            change = f"batches of {budget.tokens} tokens"
        else:
            tokens, limits = (
                (min(budget.prefill_tokens, failed.stop) + 1) // 2,
                BatchLimits.of(self._run.engines),
            )
            if tokens < _LEAST_PREFILL_TOKENS or failed.stop > limits.longest_cached:
                raise _window_too_large(failed.stop + 1, limits.cache_fault)
            budget.prefill_tokens, budget.tokens = tokens, min(budget.tokens, tokens)
            budget.may_keep_prefixes = False
            change = f"each window in pieces of {tokens} tokens"
        free_cached_memory()
        warn(f"Out of memory; going on with {change}.")

    def _fetch(self, table: WindowTable, launched: list[_Launched]) -> TokenTable:
        """Bring the batches' columns to the host. Each column is joined on its device, and needs one copy."""
        by_model = list(zip(*(batch.by_model for batch in launched), strict=True))
        columns = {
            name: np.stack([torch.cat([it[name] for it in own]).cpu().numpy() for own in by_model], 1)
            for name in by_model[0][0]
        }
        targets = {
            name: np.concatenate([it.targets[name] for it in launched]) for name in launched[0].targets
        }
        nll = 0.0 - columns.pop("logprob").astype(np.float64)
        tokens = TokenTable(targets | columns | {"nll": nll, "squares": np.square(nll)})
        for engine, is_nan in zip(self._run.engines, np.isnan(nll).T, strict=True):
            if is_nan.any():
                raise _not_a_number(engine, table, tokens.take(is_nan).in_text_order())
        return tokens


def _states(engine: Engine, batches: Iterator[tuple[Batch, Targets]]) -> Generator[Tensor, None, None]:
    yield from engine.hidden_states(batch for batch, _ in batches)


def _window_too_large(tokens: int, cache_fault: str | None) -> PplError:
    no_pieces = f" It cannot be read in pieces, since {cache_fault.rstrip('.')}." if cache_fault else ""
    return PplError(
        f"Out of memory on a single window of {tokens} tokens.{no_pieces} Use a smaller {option('window')}, "
        f"a 16-bit {option('dtype')}, or {option('stream_layers', True)} to hold less of the model."
    )


def _not_a_number(engine: Engine, table: WindowTable, bad: TokenTable) -> PplError:
    document, info = table.documents[table.owner[bad["window"][0]]], engine.info
    wider = {"float16": "bfloat16 or float32", "bfloat16": "float32"}.get(info.dtype)
    advice = (
        f"Set {option('dtype')} to {wider}."
        if wider
        else "No dtype is wider than float32, so check its weights."
    )
    return PplError(
        f"{info.name} gave NaN in {document.name} at position {bad['position'][0]}, in {info.dtype}. {advice}"
    )
