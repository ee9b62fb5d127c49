"""Token ids that another tool's rules have cut and windowed, on their way through the scoring loop."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ppl.core.windows import Window
from ppl.errors import PplError, PplWarning
from ppl.inputs.documents import Document
from ppl.model import live
from ppl.model.causal import CausalModel
from ppl.scoring.figures import Scores, run_starts
from ppl.scoring.loop import Loop
from ppl.scoring.window_table import Plan, Tokenized


@dataclass(frozen=True, slots=True)
class Request:
    ids: Sequence[int]
    windows: Iterable[Window]
    prefix: int | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    # The request's place in its list.
    index: int
    logprob: float
    # None unless first choices were asked for.
    is_greedy: bool | None


class Requests:
    """At least one request. With `share`, windows with the same input take one forward pass."""

    def __init__(self, requests: Iterable[Request], share: bool = True) -> None:
        self._plan = plan = Plan([_tokenized(index, request) for index, request in enumerate(requests)])
        self.longest_input = int(plan.lengths.max(initial=1))
        if share:
            firsts: dict[tuple[int, bytes], int] = {}
            for window, (prefix, start, stop) in enumerate(
                zip(plan.prefix, plan.start, plan.stop, strict=True)
            ):
                plan.source[window] = firsts.setdefault(
                    (prefix, plan.ids[start : stop - 1].tobytes()), window
                )

    def answers(self, model: CausalModel, batch_tokens: int, first_choices: bool = False) -> Iterator[Answer]:
        """One for each request, as soon as its last window is scored."""
        self._check_context(model)
        plan, count = self._plan, len(self._plan.documents)
        waiting = np.bincount(plan.owner, minlength=count)
        nll, misses = np.zeros(count), np.zeros(count, np.int64)

        def finished(requests: np.ndarray) -> Iterator[Answer]:
            for index in requests[waiting[requests] == 0].tolist():
                yield Answer(index, 0.0 - float(nll[index]), not misses[index] if first_choices else None)

        yield from finished(np.arange(count))
        loop = Loop(model, batch_tokens)
        loop.refresh()
        for fetch in loop.score(plan, np.arange(len(plan)), first_choices):
            scores = Scores.concatenate(fetch)
            owners = scores["document"]
            np.add.at(nll, owners, scores["nll"])
            if "misses" in scores.columns:
                np.add.at(misses, owners, scores["misses"])
            np.subtract.at(waiting, owners[run_starts(scores["window"])], 1)
            yield from finished(np.unique(owners))

    def _check_context(self, model: CausalModel) -> None:
        """The tools that we stand in for let RoPE run past the context. A table of positions would crash."""
        if model.context is None or self.longest_input <= model.context:
            return
        message = (
            f"An input of {self.longest_input} tokens is above the model's context ({model.context} tokens). "
            f"Set max_length to at most {model.context}."
        )
        if not getattr(live.text_config(model.module), "rope_parameters", None):
            raise PplError(message)
        warnings.warn(message, PplWarning, stacklevel=2)


def _tokenized(index: int, request: Request) -> Tokenized:
    ids = np.array(request.ids, np.int64)
    return Tokenized(Document(index, "ids", ids=ids), ids, request.windows, request.prefix)
