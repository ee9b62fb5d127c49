"""Keep every figure of one document, to give it back token by token."""

from dataclasses import replace
from itertools import accumulate, pairwise

from ppl.analysis.collector import Collector, Scored
from ppl.core.utf8 import text_between
from ppl.errors import PplError, option
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable
from ppl.tokenizing.ids import tokenize
from ppl.tokens import TokenScore

_COLUMNS = ("position", "nll", "entropy", "rank", "argmax")


class Transcript(Collector):
    """All the figures of one document, from one model and one process."""

    def __init__(self) -> None:
        self._scored: list[Scored] = []

    def add(self, scored: Scored) -> None:
        if scored.chunk.number or len(scored.chunk.documents) > 1:
            raise PplError(
                f"Tokens are shown for one document, and there are more. Give one text, or use {option('join', True)}."
            )
        self._scored.append(scored)

    def tokens(self, run: Run) -> tuple[TokenScore, ...]:
        tokenizer = run.any_tokenizer
        name = (lambda id: f"⟨{id}⟩") if tokenizer is None else tokenizer.token_text
        (tokenized,) = tokenize(self._scored[0].chunk.documents, run.tokenizer, run.rules)
        ids, document, edges = tokenized.ids.tolist(), tokenized.document, tokenized.edges
        if edges is None:
            texts = [name(id) for id in ids]
        else:
            texts = [text_between(document.text, start, stop) for start, stop in pairwise(edges.tolist())]
        tokens = [TokenScore(*token) for token in zip(texts, ids, strict=True)]
        scores = TokenTable.concatenate([scored.scores for scored in self._scored]).of_model(0)
        for at, nll, entropy, rank, argmax in zip(
            *(scores[column].tolist() for column in _COLUMNS), strict=True
        ):
            tokens[at] = TokenScore(texts[at], ids[at], 0.0 - nll, entropy, rank, name(argmax))
        # A document that begins with its own BOS, which served as the prefix, still shows it.
        if edges is not None and edges[0] and tokenized.prefix is not None:
            tokens.insert(0, TokenScore(document.text[: edges[0]].decode(), tokenized.prefix))
        elif document.ids is not None and len(document.ids) > len(ids):
            tokens.insert(0, TokenScore(name(int(document.ids[0])), int(document.ids[0])))
        if edges is None:
            return tuple(tokens)
        spans = pairwise(accumulate((len(token.text) for token in tokens), initial=0))
        return tuple(
            replace(token, start=start, end=end) for token, (start, end) in zip(tokens, spans, strict=True)
        )
