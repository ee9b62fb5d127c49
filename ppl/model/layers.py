"""The layers of a model that is too large to hold, whose matrices are in memory only while they run.

The rest of the time, each matrix is a single NaN, viewed in the matrix's shape. So the model has its device and its
dtype, PEFT can wrap its layers, and a use of a matrix that is not loaded cannot pass unseen.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ppl.model import live
from ppl.model.converter import Converter
from ppl.model.overrides import TorchOverride
from ppl.model.weights import SavedWeight

# Gets a layer's number and the call of that layer, and returns the layer's output.
Visitor = Callable[[int, Callable[[], Any]], Any]
visitor = ContextVar[Visitor | None]("visitor", default=None)


@dataclass
class Layer:
    """One block of the model: its matrices by their names in the model, and the saved weights that make them."""

    module: nn.Module
    matrices: dict[str, nn.Parameter]
    weights: dict[str, SavedWeight] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        """The dense layer, the copy that is made while it is converted, and the next layer, which is still packed."""
        sizes = [matrix.nbytes for matrix in self.matrices.values()]
        # A weight is decoded to float32, and held twice if it is then rearranged.
        extra = max(
            ((4 if it.row_parts else 8) * math.prod(it.shape) for it in self.weights.values()), default=0
        )
        # Experts that are saved one by one are all decoded before they are fused.
        extra += sum(sizes) if len(self.weights) > len(sizes) else 0
        return sum(sizes) + extra + sum(weight.nbytes for weight in self.weights.values())


class StreamedLayers:
    """Divides a model's weights into layers, embedding tables that are read by the row, and the rest, which stays."""

    def __init__(
        self,
        converter: Converter,
        weights: Mapping[str, SavedWeight],
        targets: Mapping[str, str],
        by_rows: bool,
    ) -> None:
        model, self._converter = converter.model, converter
        named = dict(model.named_parameters(remove_duplicate=False))
        uses = Counter(map(id, named.values()))
        ties = getattr(model, "all_tied_weights_keys", {})
        tied = {*ties, *ties.values()}
        # Norms and biases are small, and a matrix with several users would have to be loaded for each.
        free = {
            name: each
            for name, each in named.items()
            if each.ndim >= 2 and each.is_floating_point() and uses[id(each)] == 1 and name not in tied
        }
        blocks = (
            Layer(block, {name: each for name, each in block.named_parameters(prefix) if name in free})
            for prefix, block in _find_blocks(model, "")
        )
        self.layers = [layer for layer in blocks if layer.matrices]
        owners = {name: layer for layer in self.layers for name in layer.matrices}
        tables = {
            f"{name}.weight"
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding)
            and 2 * module.num_embeddings > (live.input_vocabulary(model) or 0)
        }
        self.kept, self._tables = dict(weights), dict[str, SavedWeight]()
        for key, name in targets.items():
            if name in owners:
                owners[name].weights[key] = self.kept.pop(key)
            elif by_rows and name in tables and name in free and weights[key].row_parts:
                self._tables[name] = self.kept.pop(key)
        self._streamed = {key: weight for key, weight in weights.items() if key not in self.kept}
        self.whole_bytes = sum(each.nbytes for name, each in named.items() if name not in ties)
        self.kept_bytes = self.whole_bytes - sum(named[name].nbytes for name in (*owners, *self._tables))
        self._loaded: int | None = None
        self._ahead: dict[str, Future[SavedWeight]] = {}

    def load_the_rest(self, device: torch.device) -> Any:
        """Load the weights that stay, and check the names and shapes of the others. Returns the converter's report."""
        self._device = device
        # The converter finds tensors by name, which an adapter changes. So it fills a twin.
        self._twin = copy.deepcopy(self._converter.model)
        checked, _ = self._converter.load(self._streamed, torch.device("meta"))
        report, index = self._converter.load(self.kept, device)
        report.missing_keys &= checked.missing_keys
        report.mismatched_keys |= checked.mismatched_keys
        report.conversion_errors |= checked.conversion_errors
        return report, index

    def install(self, model: nn.Module) -> None:
        """Give the finished model its placeholders, and route the calls of its layers through here."""

        def placeholder(name: str) -> nn.Parameter:
            parameter = nn.Parameter(self._not_a_number(model.get_parameter(name)), requires_grad=False)
            _set_parameter(model, name, parameter)
            return parameter

        self._table_of: dict[Tensor, SavedWeight] = {
            placeholder(name): weight for name, weight in self._tables.items()
        }
        for number, layer in enumerate(self.layers):
            layer.matrices = {name: placeholder(name) for name in layer.matrices}
            layer.module.forward = partial(self._visit, number, layer.module.forward)
        self._layer_of: dict[Tensor, int] = {
            each: at for at, layer in enumerate(self.layers) for each in layer.matrices.values()
        }

    def load(self, number: int) -> None:
        """Make this the one layer in memory, and start to read the next."""
        if number == self._loaded:
            return
        layer = self.layers[number]
        ahead = {key: self._ahead.pop(key) for key in layer.weights if key in self._ahead}
        self.drop()
        weights = {key: ahead.pop(key).result() if key in ahead else it for key, it in layer.weights.items()}
        self._loaded = number
        try:
            report, _ = self._converter.load(weights, self._device, self._twin)
            # The converter only notes an error, such as a lack of memory while it fuses experts.
            for error in report.conversion_errors.values():
                raise RuntimeError(error)
            for name, matrix in layer.matrices.items():
                matrix.data = self._twin.get_parameter(name).data
        except BaseException:
            self.drop()
            raise
        finally:
            for name, matrix in layer.matrices.items():
                _set_parameter(self._twin, name, nn.Parameter(torch.empty_like(matrix, device="meta")))
        del weights
        reader = ThreadPoolExecutor(1, "ppl-read-ahead")
        for following in self.layers[number + 1 : number + 2]:
            self._ahead = {key: reader.submit(weight.fetched) for key, weight in following.weights.items()}
        reader.shutdown(wait=False)

    def drop(self) -> None:
        """Free the layer that is in memory, and whatever has been read ahead."""
        for reading in self._ahead.values():
            reading.cancel()
        for matrix in () if self._loaded is None else self.layers[self._loaded].matrices.values():
            matrix.data = self._not_a_number(matrix)
        self._loaded, self._ahead = None, {}

    def reading_rows(self) -> TorchOverride:
        """A context in which a lookup in an embedding table reads its rows from disk."""

        def look_up(input: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
            if weight not in self._table_of:
                return functional.embedding(input, weight, *arguments, **keywords)
            ids, places = input.cpu().unique(return_inverse=True)
            rows = self._table_of[weight].read(self._device, ids).to(weight.dtype)
            return functional.embedding(places.to(self._device), rows)

        return TorchOverride(functional.embedding, look_up)

    def read_values(self, tensor: Tensor) -> Iterator[Tensor]:
        """The values that a tensor of the model would have if the model were held whole, in pieces."""
        if (table := self._table_of.get(tensor)) is not None:
            yield from (
                table.read(self._device, rows).to(tensor.dtype) for rows in table.row_steps(self._device)
            )
            return
        if (number := self._layer_of.get(tensor)) is not None:
            self.load(number)
        yield tensor

    def _visit(self, number: int, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if (visit := visitor.get()) is not None:
            return visit(number, partial(forward, *arguments, **keywords))
        self.load(number)
        return forward(*arguments, **keywords)

    def _not_a_number(self, like: Tensor) -> Tensor:
        return torch.full((), torch.nan, dtype=like.dtype, device=self._device).expand(like.shape)


def _find_blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists of modules, with their names."""
    for name, child in module.named_children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and not is_container:
            yield prefix + name, child
        else:
            yield from _find_blocks(child, f"{prefix}{name}.")


def _set_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, parameter)
