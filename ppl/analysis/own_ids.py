"""Check that a model which reads with the base's tokenizer would get the same ids from its own."""

from collections.abc import Iterator

import numpy as np

from ppl.errors import warn
from ppl.inputs.documents import Document
from ppl.scoring.division import RankSlice
from ppl.scoring.run import Run
from ppl.tokenizing.ids import added_tokens, takes_bos, text_prefix


class OwnIdsCheck:
    """An accumulator that tokenizes each chunk of a comparison again, until a document's ids differ."""

    def __init__(self, run: Run) -> None:
        self._run, self._own = run, run.models[-1].own_tokenizer
        self.has_failed = False

    def watch(self, slices: Iterator[RankSlice]) -> Iterator[RankSlice]:
        for each in slices:
            self.check(each)
            yield each

    def check(self, rank_slice: RankSlice) -> bool:
        """Whether any document so far has other ids."""
        if self._own is not None and not self.has_failed:
            self._check(rank_slice.documents)
        return self.has_failed

    def _check(self, given: list[Document]) -> None:
        for parses_special in (False, True):
            documents = [it for it in given if it.text and self._is_parsed(it) == parses_special]
            if documents and (place := self._first_difference(documents, parses_special)):
                self.has_failed = True
                base, other = (engine.info.name for engine in self._run.engines)
                warn(
                    f"The tokenizer of {other} gives other token ids than that of {base}, first {place}. Both "
                    "models read the base's ids, so the scores leave out what that difference costs."
                )
                return

    def _is_parsed(self, document: Document) -> bool:
        tokenizer, rules = self._run.tokenizer, self._run.rules
        if document.kind == "chat" or rules.parses_special_tokens:
            return True
        spells_special = rules.finds_markup and tokenizer.for_text.spelled_special.search(document.text)
        return bool(spells_special and tokenizer.is_markup(document.text))

    def _first_difference(self, documents: list[Document], parses_special: bool) -> str | None:
        assert self._own is not None
        tokenizers, rules = (self._run.tokenizer.for_text, self._own), self._run.rules
        if rules.bos == "auto" and any(document.kind != "chat" for document in documents):
            first, second = (
                takes_bos(each, rules) and (text_prefix(each, rules), added_tokens(each, rules)[0])
                for each in tokenizers
            )
            if first != second:
                return "in the BOS before each text"
        if tokenizers[0].digest == tokenizers[1].digest and not parses_special:
            return None
        texts = [document.text for document in documents]
        lent, own = (each.encode(texts, parses_special) for each in tokenizers)
        for document, ours, theirs in zip(documents, lent, own, strict=True):
            if not np.array_equal(ours.ids, theirs.ids):
                shared = min(len(ours.ids), len(theirs.ids))
                at = np.argmax(np.append(ours.ids[:shared] != theirs.ids[:shared], True))
                return f"at byte {ours.ends[at - 1] if at else 0:,} of {document.name}"
        return None
