"""Keep every row of one document, to give it back token by token."""

from ppl.errors import PplError
from ppl.inputs.corpus import Unit
from ppl.inputs.documents import Document
from ppl.scoring.figures import Scores
from ppl.tokenizing.encoder import Encoder
from ppl.tokenizing.ids import Planner
from ppl.tokens import TokenScore, token_texts

_FIGURES = ("position", "nll", "entropy", "rank", "argmax")


class Transcript:
    def __init__(self) -> None:
        self._document: Document | None = None
        self._scores: list[Scores] = []

    def watch(self, unit: Unit, scores: Scores) -> None:
        if unit.number or len(unit.documents) > 1:
            raise PplError(
                "Tokens are shown for one document, and there are more. Give one text, or use --join."
            )
        self._document = unit.documents[0]
        self._scores.append(scores)

    def merge(self, other: "Transcript") -> None:
        self._document = self._document or other._document
        self._scores += other._scores

    def tokens(self, planner: Planner, encoder: Encoder | None) -> tuple[TokenScore, ...]:
        assert self._document is not None
        name = (lambda id: f"⟨{id}⟩") if encoder is None else encoder.token_text
        (tokenized,), _ = planner.tokenize([self._document])
        ids, text, edges = tokenized.ids.tolist(), self._document.text, tokenized.edges
        texts = [name(id) for id in ids] if edges is None else token_texts(text, edges)
        tokens = [TokenScore(*token) for token in zip(texts, ids, strict=True)]
        scores = Scores.concatenate(self._scores)
        for at, nll, entropy, rank, argmax in zip(
            *(scores[column].tolist() for column in _FIGURES), strict=True
        ):
            tokens[at] = TokenScore(texts[at], ids[at], 0.0 - nll, entropy, rank, name(argmax))
        if edges is not None and edges[0] and tokenized.prefix is not None:
            # The text spells its own BOS, which served as the prefix.
            tokens.insert(0, TokenScore(text[: edges[0]].decode(), tokenized.prefix))
        elif (given := self._document.ids) is not None and len(given) > len(ids):
            tokens.insert(0, TokenScore(name(int(given[0])), int(given[0])))
        return tuple(tokens)
