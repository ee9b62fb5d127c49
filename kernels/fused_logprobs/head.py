"""The last layer of a language model, as data."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Head:
    """An LM head. z = scale * (hidden @ weight.T + bias), and the logits are z, or softcap * tanh(z / softcap).

    `weight` is (V, D) and `bias` is (V,). Either may be a view or a Parameter, and neither is copied.
    """

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    @property
    def vocab_size(self) -> int:
        return self.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.weight.shape[1]

    def columns(self, start: int, stop: int) -> "Head":
        """The head that gives logits [start, stop) alone, as a view."""
        bias = None if self.bias is None else self.bias[start:stop]
        return Head(self.weight[start:stop], bias, self.scale, self.softcap)
