"""A sweep, which takes many forward passes through each layer before the next layer is loaded.

Each pass runs the model's own forward in a greenlet, and waits at every layer until that layer is loaded. Its stack
keeps all that one layer hands to the next, so no architecture needs code of its own. Threads would do the same,
but each would get its own team of OpenMP workers, its own heap and its own cuBLAS workspace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ppl.model import live
from ppl.model.forward import Forward
from ppl.model.layers import StreamedLayers, Visitor, visitor
from ppl.model.overrides import without_needless_waits

_Key = tuple[tuple[int, ...], ...]


class CheckPasses:
    """Spares the self-check's few short passes a sweep each.

    Before the first sweep they run one layer and skip the others, which is enough to find the LM head. They then
    join that sweep, which records every layer's output. From then on they replay those outputs, and are exact.
    """

    def __init__(self, layers: StreamedLayers) -> None:
        self._layers = layers
        self.is_enabled = True
        self.waiting: dict[_Key, Tensor] = {}
        self.recorded: dict[_Key, list[Any]] = {}

    def visitor_for(self, inputs: Tensor) -> Visitor | None:
        key, outputs = tuple(map(tuple, inputs.tolist())), list[Any]()
        if not self.is_enabled or (self.recorded and key not in self.recorded):
            return None
        if self.recorded:
            replayed = iter(self.recorded[key])
            return lambda *_: _copied(next(replayed))
        self.waiting[key] = inputs

        def first_layer_only(number: int, call: Callable[[], Any]) -> Any:
            if not outputs:
                self._layers.load(number)
                outputs.append(call())
            return _copied(outputs[0])

        return first_layer_only


class StreamedForward(Forward):
    """The forward passes of a model whose layers are streamed."""

    def __init__(
        self, model: nn.Module, without_adapter: bool, layers: StreamedLayers, checks: CheckPasses
    ) -> None:
        super().__init__(model, without_adapter)
        self._layers, self._checks = layers, checks

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        with super().eval_mode(), self._layers.reading_rows():
            yield

    def sweep(
        self,
        inputs: Sequence[Tensor],
        keep: Callable[[int, Tensor], Tensor],
        takes_logits: bool,
        on_layer: Callable[[int], None],
    ) -> list[Tensor]:
        """For each input, what `keep` makes of its number and of its head's inputs, or else of its logits."""
        seen, kept = dict[greenlet, Tensor](), dict[int, Tensor]()
        recorded = {key: list[Any]() for key in self._checks.waiting}

        def shrink(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            seen[getcurrent()] = arguments[0]
            return (arguments[0][:1, -1:], *arguments[1:])

        def score(number: int, ids: Tensor) -> None:
            visitor.set(_wait_and_call)
            output = self._run_model(ids, **self._arguments)
            whole = self._logits_in(output) if takes_logits else seen.pop(getcurrent())
            kept[number] = keep(number, whole[:, -ids.shape[1] :])

        def record(key: _Key, ids: Tensor) -> None:
            def visit(number: int, call: Callable[[], Any]) -> Any:
                recorded[key].append(_copied(output := _wait_and_call(number, call)))
                return output

            visitor.set(visit)
            self._run_model(ids, **self._arguments)

        passes = [partial(score, *each) for each in enumerate(inputs)]
        passes += [partial(record, *each) for each in self._checks.waiting.items()]
        # Greenlets share torch's modes, which belong to a thread. So these are entered once, for all.
        with (
            self.eval_mode(),
            without_needless_waits(),
            self._shortcuts(sum(ids.numel() for ids in inputs)),
            nullcontext()
            if takes_logits or not self.head
            else self.head.register_forward_pre_hook(shrink, prepend=True),
        ):
            _run_in_lockstep(passes, self._layers, on_layer)
        self._checks.recorded |= recorded
        self._checks.waiting.clear()
        return [kept[number] for number in range(len(inputs))]

    def _output(self, inputs: Tensor, **arguments: Any) -> Any:
        # A check that perturbs the embedding must see what the real layers make of that.
        is_perturbed = self._checks.recorded and getattr(live.embedding(self.model), "_forward_hooks", None)
        token = visitor.set(None if is_perturbed else self._checks.visitor_for(inputs))
        try:
            return super()._output(inputs, **arguments)
        finally:
            visitor.reset(token)


def _run_in_lockstep(
    passes: Sequence[Callable[[], None]], layers: StreamedLayers, on_layer: Callable[[int], None]
) -> None:
    runs = [greenlet(each) for each in passes]
    try:
        wanted = {}
        for run in runs:
            run.gr_context = copy_context()
            wanted[run] = run.switch()
        while waiting := [run for run in runs if not run.dead]:
            number = wanted[waiting[0]]
            on_layer(number)
            layers.load(number)
            for run in waiting:
                if wanted[run] == number:
                    wanted[run] = run.switch()
    finally:
        # After an error or Ctrl-C, this unwinds the passes that still wait, and frees their tensors.
        for run in reversed(runs):
            run.throw()
        layers.drop()


def _wait_and_call(number: int, call: Callable[[], Any]) -> Any:
    getcurrent().parent.switch(number)
    return call()


def _copied(output: Any) -> Any:
    """A layer's output with tensors of its own, since the next layer may change them in place."""
    return tree_map_only(Tensor, Tensor.clone, output)
