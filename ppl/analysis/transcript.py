"""One document's scores, token by token."""

from dataclasses import replace
from itertools import accumulate, pairwise

from ppl.core.utf8 import text_between
from ppl.inputs.documents import Document
from ppl.results.tokens import TokenScore
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable
from ppl.tokenizing.ids import tokenize

COLUMNS = ("position", "nll", "entropy", "rank", "argmax")


def token_scores(run: Run, document: Document, scores: TokenTable) -> tuple[TokenScore, ...]:
    """Every token of the document. `scores` has the `COLUMNS` of those that were scored."""
    tokenizer = run.any_tokenizer
    name = (lambda id: f"⟨{id}⟩") if tokenizer is None else tokenizer.token_text
    (tokenized,) = tokenize([document], run.tokenizer, run.rules)
    ids, edges = tokenized.ids.tolist(), tokenized.edges
    if edges is None:
        texts = [name(id) for id in ids]
    else:
        texts = [text_between(document.text, start, stop) for start, stop in pairwise(edges.tolist())]
    tokens = [TokenScore(*token) for token in zip(texts, ids, strict=True)]
    for at, nll, entropy, rank, argmax in zip(*(scores[column].tolist() for column in COLUMNS), strict=True):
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
