"""From a unit's documents to its plan: tokenizing, the BOS rule and the windows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ppl.core import windows
from ppl.core.protocols import SLIDING, Rules
from ppl.errors import PplError
from ppl.inputs.corpus import Unit
from ppl.inputs.documents import Document
from ppl.scoring.window_table import Facts, Plan, Tokenized
from ppl.tokenizing.encoder import Encoded, Encoder

_WHITE_SPACE = re.compile(r"\s+")


@dataclass(frozen=True)
class Planner:
    rules: Rules
    # Called only when there is text, since token ids need no tokenizer.
    encoder: Callable[[], Encoder]
    # The BOS and the prefix token for documents of ids.
    bos: int | None
    prefix: int | None

    def plan(self, unit: Unit) -> tuple[Plan, Facts]:
        tokenized, rules = self.tokenize(unit.documents)
        plan = Plan(tokenized, unit.start)
        words = sum(_words(item.document.text) for item in tokenized if len(item.ids))
        return plan, Facts(len(plan.ids), words, len(plan), sorted(rules))

    def tokenize(self, documents: Sequence[Document]) -> tuple[list[Tokenized], set[str]]:
        """The documents' tokens, and the BOS rules that they fell under."""
        plain = [document for document in documents if document.text and document.kind != "chat"]
        encoded = iter(self._encode_plain(plain) if plain else [])
        tokenized, rules = [], set()
        for document in documents:
            if not document.size:
                tokenized.append(Tokenized(document, np.zeros(0, np.int32), ()))
                continue
            if document.ids is not None:
                item, rule = self._own_bos(
                    Tokenized(document, document.ids, (), mask=document.mask), self.bos
                )
            elif document.kind == "chat":
                item = self._with_text(document, self._encode_chat(document))
                item, rule = self._own_bos(item, self.encoder().bos)
            else:
                item, rule = self._with_text(document, *next(encoded)), self._text_rule()
                if rule == "never" and item.mask is not None and item.mask[:1].any():
                    # A completion with no token of prompt.
                    rule = "document"
            tokenized.append(self._with_windows(item, rule))
            rules.add(rule)
        return tokenized, rules

    def prefix_for(self, has_text: bool) -> int | None:
        return self.encoder().prefix if has_text else self.prefix

    def _text_rule(self) -> str:
        return self.rules.bos_rule(self.encoder().adds_bos)

    def _encode_plain(self, documents: list[Document]) -> list[tuple[Encoded, int]]:
        """Each text's tokens, and how many of its leading bytes spell a BOS that serves as the prefix."""
        encoder = self.encoder()
        bos = b"" if self._text_rule() == "never" else encoder.bos_text
        skips = [len(bos) * document.text.startswith(bos) for document in documents]
        texts = [document.text[skip:] for document, skip in zip(documents, skips, strict=True)]
        return list(zip(encoder.encode(texts, self.rules.protocol.parses_special_tokens), skips, strict=True))

    def _encode_chat(self, document: Document) -> Encoded:
        encoder = self.encoder()
        whole = encoder.encode([document.text], parse_special=True)[0]
        if not document.literals:
            return whole
        # Between the template's own special tokens, encode again where a message spelled one.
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

    def _with_text(self, document: Document, encoded: Encoded, skip: int = 0) -> Tokenized:
        mask = None
        if document.kind != "text":
            mask = np.zeros(len(encoded.ids), bool)
            for span in document.spans:
                start, stop = (
                    self.encoder().tokens_before(document.text[skip:], encoded, max(at - skip, 0))
                    for at in span
                )
                mask[start:stop] = True
        edges = np.concatenate([[0], encoded.ends])
        edges += skip
        return Tokenized(document, encoded.ids, (), edges=edges, mask=mask)

    def _own_bos(self, item: Tokenized, bos: int | None) -> tuple[Tokenized, str]:
        """Ids and chats come with their BOS, if they have one. It serves as the prefix."""
        has_bos = len(item.ids) > 0 and item.ids[0] == bos
        rule = self.rules.bos_rule(has_bos)
        if not has_bos or rule == "never":
            return item, rule
        edges, mask = (None if column is None else column[1:] for column in (item.edges, item.mask))
        return replace(item, ids=item.ids[1:], prefix=bos, edges=edges, mask=mask), rule

    def _with_windows(self, item: Tokenized, rule: str) -> Tokenized:
        rules, count = self.rules, len(item.ids)
        if item.document.kind == "completion" and item.mask is not None:
            if rules.protocol is not SLIDING:
                raise PplError(
                    f"The {rules.protocol.name} protocol has no prompts. Use the sliding protocol."
                )
            prompt = count - int(item.mask.sum())
            planned = windows.completion(count, prompt, rules.window, rules.stride, rule)
        else:
            planned = rules.windows(count, rule)
        prefix = self.prefix_for(item.edges is not None) if item.prefix is None else item.prefix
        if prefix is None and rule != "never":
            raise PplError(
                f"{item.document.name} needs a prefix token, but there is neither a BOS nor an EOS token to "
                'serve as one. Give a tokenizer that has one, or use bos "never" and no empty prompt.'
            )
        return Tokenized(item.document, item.ids, planned, prefix, item.edges, item.mask)


def _words(text: bytes) -> int:
    """The pieces of a split on white space, empty ends included, without building them."""
    return 1 + len(_WHITE_SPACE.findall(text.decode()))
