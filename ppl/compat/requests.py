"""Another tool's requests, as documents of token ids for the flow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ppl.analysis.collector import Collector, Scored
from ppl.api.flow import flow, started, to_end
from ppl.inputs.documents import Document
from ppl.results import CompletionScore
from ppl.scoring.run import Run


@dataclass(frozen=True, slots=True)
class Request:
    """Token ids that the other tool has made. All but the first `context` are scored; None means all."""

    ids: Sequence[int]
    context: int | None = None

    def document(self, index: int) -> Document:
        ids = np.array(self.ids, np.int64)
        if self.context is None:
            return Document(index, "ids", ids=ids)
        return Document(index, "completion", ids=ids, mask=np.arange(len(ids)) >= self.context)


class _Answers(Collector):
    """Hands on each request's score as soon as its last token is scored, so that a cache can keep it."""

    def __init__(self, requests: Sequence[Request], answer: Callable[[int, CompletionScore], object]) -> None:
        self._answer = answer
        self._tokens = np.array([len(request.ids) - (request.context or 0) for request in requests])
        self._left = self._tokens.copy()
        self._nll, self._misses = np.zeros(len(requests)), np.zeros(len(requests))
        self._hand_on(np.arange(len(requests)))

    def add(self, scored: Scored) -> None:
        figures = scored.scores.of_model(0)
        np.add.at(self._nll, figures["document"], figures["nll"])
        np.subtract.at(self._left, figures["document"], 1)
        if "argmax" in figures:
            np.add.at(self._misses, figures["document"], figures["argmax"] != figures["token"])
        self._hand_on(np.unique(figures["document"]))

    def _hand_on(self, requests: np.ndarray) -> None:
        for at in requests[self._left[requests] == 0].tolist():
            self._answer(
                at, CompletionScore(0.0 - float(self._nll[at]), int(self._tokens[at]), not self._misses[at])
            )


def answer_requests(
    requests: Sequence[Request], run: Run, answer: Callable[[int, CompletionScore], object]
) -> None:
    """Call `answer` with each request's index and score, in no set order. `is_greedy` needs statistics."""
    documents = [request.document(index) for index, request in enumerate(requests)]
    # They are all in memory anyway, and one chunk sorts best into batches.
    corpus = run.corpus(documents, as_one_chunk=True)
    with started(corpus, [run]) as job:
        to_end(flow(job, [_Answers(requests, answer)]))


def check_context(run: Run, longest_input: int) -> None:
    for model in run.running:
        model.check_length(longest_input, f"An input of {longest_input} tokens", "max_length")
