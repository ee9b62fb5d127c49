"""The engine of a model that does not fit in memory, which it scores one layer at a time."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from ppl.core.processes import is_first_process, is_one_of_many
from ppl.errors import PplError, is_out_of_memory, warn
from ppl.model import live
from ppl.model.batches import Batch, ScheduleFault
from ppl.model.engine import BatchLimits
from ppl.model.fingerprint import fingerprint
from ppl.model.forward import Forward
from ppl.model.heads import LogitsHead
from ppl.model.layers import StreamedLayers
from ppl.model.memory import LEAST_SWEEP_TOKENS, waiting_values
from ppl.model.placement import free_cached_memory, to_device
from ppl.model.resident import ResidentEngine
from ppl.model.sweeps import CheckPasses, StreamedForward
from ppl.results.values import binary_units

# A kill loses the sweep that is under way, so one is to take no longer than this.
_SWEEP_SECONDS = 900
# Multiplications in a second, for each core of a CPU and for a GPU. They size the first sweep alone.
_CORE_RATE, _GPU_RATE = 3e10, 3e13
# So few waiting batches take less memory than the one that runs.
_FEW_BATCHES = 8


class StreamingEngine(ResidentEngine):
    """The engine of a model with streamed layers. The batches of one sweep hold about `sweep_bytes`."""

    forward: StreamedForward
    # A text that came in steps would need a sweep for each.
    needs_whole_chunks = True

    def __init__(
        self,
        module: nn.Module,
        name: str,
        backend: str,
        layers: StreamedLayers,
        sweep_bytes: int,
        **settings: Any,
    ) -> None:
        self._layers, self._checks, self._sweep_bytes = layers, CheckPasses(layers), sweep_bytes
        super().__init__(module, name, backend, **settings)
        rate = _CORE_RATE * torch.get_num_threads() if self.device.type == "cpu" else _GPU_RATE
        self._tokens_per_second = rate / (layers.whole_bytes / self.states_dtype.itemsize)
        if is_first_process(is_one_of_many()):
            tokens = min(self._most_tokens, max(sweep_bytes // self._token_bytes(0), 1))
            logging.getLogger("ppl").warning(
                "Streaming the %d layers of %r (%s in %s), in sweeps of up to %s tokens.",
                *(len(layers.layers), name, binary_units(layers.whole_bytes), self.info.dtype, f"{tokens:,}"),
            )

    def hidden_states(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        source, queue = iter(batches), deque[Batch]()
        while sweep := self._take_sweep(source, queue):
            try:
                states = deque(self._sweep(sweep))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or len(sweep) <= _FEW_BATCHES:
                    raise
                self._sweep_bytes = sum(map(self._batch_bytes, sweep)) // 2
                warn(f"Out of memory; going on with sweeps of {binary_units(self._sweep_bytes)}.")
                queue.extendleft(reversed(sweep))
                continue
            while states:
                yield states.popleft()

    def fingerprint(self) -> dict[str, Any]:
        try:
            return fingerprint(self.module, self.info.dtype, self._without_adapter, self._layers.read_values)
        finally:
            self._layers.drop()

    def limits(self) -> BatchLimits:
        """Whole windows only. A shared prefix would need the KV cache of every layer, and a sweep of its own."""
        limits = super().limits()
        return BatchLimits(limits.pass_tokens, limits.rope_switches, limits.longest_batched)

    @contextmanager
    def session(self, distributed: bool) -> Iterator[None]:
        try:
            with super().session(distributed):
                yield
        finally:
            self._layers.drop()

    def _take_sweep(self, source: Iterator[Batch], queue: deque[Batch]) -> list[Batch]:
        """The next batches that fit in a sweep's memory and time, and at least one. The queue comes first."""
        sweep, size, tokens = list[Batch](), 0, 0
        while (batch := queue.popleft() if queue else next(source, None)) is not None:
            size, tokens = size + self._batch_bytes(batch), tokens + batch.inputs.size
            if sweep and (size > self._sweep_bytes or tokens > self._most_tokens):
                queue.appendleft(batch)
                break
            sweep.append(batch)
        return sweep

    def _sweep(self, batches: list[Batch]) -> list[Tensor]:
        free_cached_memory()
        started, count = time.monotonic(), len(self._layers.layers)
        tokens, is_first = sum(batch.inputs.size for batch in batches), bool(self._checks.waiting)
        takes_logits, was_batched = isinstance(self.head, LogitsHead), self.can_batch

        def keep(number: int, states: Tensor) -> Tensor:
            rows, positions = (
                to_device(it, states.device) for it in (batches[number].rows, batches[number].positions)
            )
            return states[rows, positions]

        def on_layer(number: int) -> None:
            pace = (
                (time.monotonic() - started) / number if number else tokens / self._tokens_per_second / count
            )
            left = timedelta(seconds=round(pace * (count - number)))
            self.show_status(f"layer {number + 1} of {count}, {left} left in this sweep")

        inputs = [to_device(batch.inputs, self.device) for batch in batches]
        states = self.forward.sweep(inputs, keep, takes_logits, on_layer)
        if tokens >= self._most_tokens // 2:
            self._tokens_per_second = tokens / (time.monotonic() - started)
        if is_first:
            self._check(self.forward)
            if takes_logits != isinstance(self.head, LogitsHead) or (was_batched and not self.can_batch):
                raise ScheduleFault
        return states

    def _check(self, forward: Forward) -> None:
        try:
            super()._check(forward)
        # A model may fail in any way on layers that are skipped or replayed. Its real layers then decide.
        except Exception as error:
            # What torch says of a write to a placeholder.
            if "written-to tensor" in str(error):
                raise PplError(
                    f'The layers of "{self._name}" cannot be streamed, since it changes its own weights as it runs.'
                ) from error
            if is_out_of_memory(error) or not self._checks.is_enabled:
                raise
            self._checks.is_enabled = False
            self._checks.waiting.clear()
            super()._check(forward)

    def _new_forward(self) -> Forward:
        return StreamedForward(self.module, self._without_adapter, self._layers, self._checks)

    def _longest_cached(self) -> int:
        return 0

    @property
    def _most_tokens(self) -> int:
        return max(int(_SWEEP_SECONDS * self._tokens_per_second), LEAST_SWEEP_TOKENS)

    def _batch_bytes(self, batch: Batch) -> int:
        return batch.inputs.size * self._token_bytes(batch.inputs.shape[1])

    def _token_bytes(self, length: int) -> int:
        logits = self.head.width if isinstance(self.head, LogitsHead) else 0
        return (waiting_values(live.hidden_size(self.module), length) + logits) * self.states_dtype.itemsize
