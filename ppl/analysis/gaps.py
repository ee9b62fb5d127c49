"""The tokens and documents that make most of the gap between two models, in fixed memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from ppl.comparison import DocumentGap, TokenGap
from ppl.inputs.corpus import Unit
from ppl.scoring.figures import Scores
from ppl.tokens import character_start, text_between

_KEPT = 10
_CONTEXT_BYTES = 48

Gap = TypeVar("Gap", TokenGap, DocumentGap)


@dataclass
class Extremes(Generic[Gap]):
    """Both ends are kept, since which model loses is known only at the end."""

    # Ties go to the earlier place, whatever the order of scoring.
    kept: list[tuple[tuple[int, int], Gap]] = field(default_factory=list)

    def candidates(self, gaps: np.ndarray) -> list[int]:
        """The rows of these gaps that may belong among the extremes."""
        rows = []
        for sign in (1, -1):
            top = self.top(sign)
            least = sign * top[-1].gap if len(top) == _KEPT else np.finfo(float).tiny
            (above,) = np.nonzero(sign * gaps >= least)
            rows += above[np.argsort(-sign * gaps[above], kind="stable")[:_KEPT]].tolist()
        return rows

    def add(self, placed: Iterable[tuple[tuple[int, int], Gap]]) -> None:
        self.kept += placed
        self.kept = self._placed_top(1) + self._placed_top(-1)

    def top(self, sign: float) -> tuple[Gap, ...]:
        """The largest gaps of this sign. There are none for 0."""
        return tuple(gap for _, gap in self._placed_top(sign))

    def _placed_top(self, sign: float) -> list[tuple[tuple[int, int], Gap]]:
        signed = (item for item in self.kept if sign * item[1].gap > 0)
        return sorted(signed, key=lambda item: (-abs(item[1].gap), item[0]))[:_KEPT]


def difference(nll: np.ndarray, base_nll: np.ndarray) -> np.ndarray:
    """NaN, and so never an extreme, where both are infinite."""
    with np.errstate(invalid="ignore"):
        return nll - base_nll


class DocumentGaps(Extremes[DocumentGap]):
    def watch(
        self, base_nll: np.ndarray, nll: np.ndarray, identify: Callable[[int], tuple[int, str | None]]
    ) -> None:
        gaps = difference(nll, base_nll)
        found = [
            DocumentGap(*identify(row), float(base_nll[row]), float(nll[row]), float(gaps[row]))
            for row in self.candidates(gaps)
        ]
        self.add(((gap.index, 0), gap) for gap in found)


class TokenGaps(Extremes[TokenGap]):
    def watch(self, unit: Unit, scores: Scores) -> None:
        gaps = difference(scores["nll"], scores["base_nll"])
        if not (rows := self.candidates(gaps)):
            return
        texts = {document.index: document.text for document in unit.documents}
        for row in rows:
            index, position, token, start, size = (
                int(scores[name][row]) for name in ("document", "position", "token", "offset", "bytes")
            )
            text = texts[index]
            context = text_between(text, start - _CONTEXT_BYTES, start)
            shown = _whole_characters(text, start, start + size) if text else f"⟨{token}⟩"
            base_logprob, logprob = (0.0 - float(scores[name][row]) for name in ("base_nll", "nll"))
            gap = TokenGap(index, position, context, shown, base_logprob, logprob, float(gaps[row]))
            self.add([((index, position), gap)])

    def merge(self, other: "TokenGaps") -> None:
        self.add(other.kept)


def _whole_characters(text: bytes, start: int, stop: int) -> str:
    while character_start(text, stop) != stop:
        stop += 1
    return text_between(text, start, stop)
