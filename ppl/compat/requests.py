"""Another tool's requests, as documents of token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.pipeline import evaluate_all, start_jobs
from ppl.results.documents import CompletionScore
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable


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


class _Answers(Accumulator):
    """Hands on each request's score as soon as its last token is scored, so that a cache can keep it."""

    def __init__(
        self, requests: Sequence[Request], answer: Callable[[int, CompletionScore], object], with_greedy: bool
    ) -> None:
        self._answer, self.needs = answer, frozenset({"argmax"} if with_greedy else ())
        self._tokens = np.array([len(request.ids) - (request.context or 0) for request in requests])
        self._left = self._tokens.copy()
        self._nll, self._misses = np.zeros(len(requests)), np.zeros(len(requests))
        self._hand_on(np.arange(len(requests)))

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        own = tokens.of_model(0)
        np.add.at(self._nll, own["document"], own["nll"])
        np.subtract.at(self._left, own["document"], 1)
        if "argmax" in own:
            np.add.at(self._misses, own["document"], own["argmax"] != own["token"])
        self._hand_on(np.unique(own["document"]))

    def _hand_on(self, requests: np.ndarray) -> None:
        for at in requests[self._left[requests] == 0].tolist():
            self._answer(
                at, CompletionScore(0.0 - float(self._nll[at]), int(self._tokens[at]), not self._misses[at])
            )


def answer_requests(
    requests: Sequence[Request],
    run: Run,
    answer: Callable[[int, CompletionScore], object],
    with_greedy: bool = False,
) -> None:
    """Call `answer` with each request's index and score, in no set order. `is_greedy` needs `with_greedy`."""
    documents = [request.document(index) for index, request in enumerate(requests)]
    # They are all in memory anyway, and one chunk sorts best into batches.
    corpus = run.corpus(documents, as_one_chunk=True)
    with start_jobs(corpus, [run]) as (job,):
        evaluate_all(job, [_Answers(requests, answer, with_greedy)])


def check_context(run: Run, longest_input: int) -> None:
    for engine in run.engines:
        engine.check_length(longest_input, f"An input of {longest_input} tokens", "max_length")
