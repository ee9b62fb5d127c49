"""From documents to token ids, with the BOS rule applied and the scored tokens marked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ppl.core.protocols import Rules
from ppl.errors import PplError, option
from ppl.inputs.documents import Document
from ppl.tokenizing.encoder import Encoded, Encoder
from ppl.tokenizing.loading import ModelTokenizer


@dataclass(frozen=True, slots=True)
class Tokenized:
    """One document's token ids, which leave out the prefix token."""

    document: Document
    ids: np.ndarray
    # The byte at which each token starts, and then the last one's end. None for a document of ids.
    edges: np.ndarray | None = None
    # Which tokens are scored. None means all that the protocol scores.
    mask: np.ndarray | None = None
    # The BOS rule that applies. An empty document has none.
    bos_rule: str | None = None
    prefix: int | None = None


def tokenize(documents: Sequence[Document], tokenizer: ModelTokenizer, rules: Rules) -> list[Tokenized]:
    # Texts and completions are encoded in one call, which is much faster than a call for each.
    plain = [document for document in documents if document.text and document.kind != "chat"]
    texts = iter(_texts(plain, tokenizer.encoder, rules) if plain else [])

    def tokenized(document: Document) -> Tokenized:
        if not document.size:
            return Tokenized(document, np.zeros(0, np.int32))
        if document.ids is not None:
            given = Tokenized(document, document.ids, mask=document.mask, prefix=tokenizer.prefix)
            return _with_own_bos(given, tokenizer.bos, rules)
        if document.kind == "chat":
            encoder = tokenizer.encoder
            return _with_own_bos(
                _marked(document, encoder, _encode_chat(document, encoder)), encoder.bos, rules
            )
        return next(texts)

    return [_check_prefix(tokenized(document)) for document in documents]


def _texts(documents: list[Document], encoder: Encoder, rules: Rules) -> list[Tokenized]:
    rule = rules.bos_rule(encoder.adds_bos)
    # A text that begins by spelling out the BOS has its prefix already.
    bos = b"" if rule == "never" else encoder.bos_text
    skips = [len(bos) * document.text.startswith(bos) for document in documents]
    texts = [document.text[skip:] for document, skip in zip(documents, skips, strict=True)]
    encodings = encoder.encode(texts, rules.protocol.parses_special_tokens)
    tokenized = []
    for document, encoded, skip in zip(documents, encodings, skips, strict=True):
        item = _marked(document, encoder, encoded, skip, rule)
        has_no_prompt = rule == "never" and item.mask is not None and item.mask[:1].any()
        tokenized.append(replace(item, bos_rule="document") if has_no_prompt else item)
    return tokenized


def _encode_chat(document: Document, encoder: Encoder) -> Encoded:
    whole = encoder.encode([document.text], parse_special=True)[0]
    if not document.literals:
        return whole
    # A message spells a special token. Between the template's own special tokens, encode it again as text.
    edges = np.concatenate([[0], whole.ends])
    literal = np.diff(np.searchsorted(document.literals, edges)) > 0
    markup = np.flatnonzero(np.isin(whole.ids, list(encoder.special_tokens)) & ~literal)
    parts = []
    for start, stop in pairwise(sorted({0, *markup, *(markup + 1), len(whole.ids)})):
        part = Encoded(whole.ids[start:stop], whole.ends[start:stop] - edges[start])
        if literal[start:stop].any():
            part = encoder.encode([document.text[edges[start] : edges[stop]]])[0]
        parts.append((part.ids, part.ends + edges[start]))
    return Encoded(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _marked(
    document: Document, encoder: Encoder, encoded: Encoded, skip: int = 0, bos_rule: str | None = None
) -> Tokenized:
    """With a mask over the document's spans. `encoded` leaves out the text's first `skip` bytes."""
    mask = None
    if document.kind != "text":
        mask, text = np.zeros(len(encoded.ids), bool), document.text[skip:]
        for span in document.spans:
            start, stop = (encoder.tokens_before(text, encoded, max(at - skip, 0)) for at in span)
            mask[start:stop] = True
    edges = np.concatenate([[0], encoded.ends])
    edges += skip
    return Tokenized(document, encoded.ids, edges, mask, bos_rule, encoder.prefix)


def _with_own_bos(item: Tokenized, bos: int | None, rules: Rules) -> Tokenized:
    """Token ids and chats bring their own BOS, if they have one. It serves as the prefix."""
    has_bos = len(item.ids) > 0 and item.ids[0] == bos
    rule = rules.bos_rule(has_bos)
    if not has_bos or rule == "never":
        return Tokenized(item.document, item.ids, item.edges, item.mask, rule, item.prefix)
    edges, mask = (None if column is None else column[1:] for column in (item.edges, item.mask))
    return Tokenized(item.document, item.ids[1:], edges, mask, rule, bos)


def _check_prefix(item: Tokenized) -> Tokenized:
    if item.prefix is None and item.bos_rule not in (None, "never"):
        raise PplError(
            f"{item.document.name} needs a prefix token, but there is neither a BOS nor an EOS token to "
            f"serve as one. Give a tokenizer that has one, or use {option('bos', 'never')} and no empty prompt."
        )
    return item
