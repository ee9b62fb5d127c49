"""The counts of tokens, words and windows in some documents."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Counts:
    """What a result says of the text itself, whether or not all of it is scored."""

    tokens: int = 0
    words: int = 0
    windows: int = 0
    bos_rules: Sequence[str] = ()
    # The chats and completions that do not fit in one window, and the window that would hold them all.
    cut_documents: int = 0
    window_needed: int = 0
    # The texts that spell out special tokens: those that a chat template wrote, and the others.
    markup_documents: int = 0
    mentioning_documents: int = 0
    # These need no tokenizer, so the counts that a run folder saves for a chunk lack them.
    documents: int = 0
    empty_documents: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.tokens + other.tokens,
            self.words + other.words,
            self.windows + other.windows,
            sorted({*self.bos_rules, *other.bos_rules}),
            self.cut_documents + other.cut_documents,
            max(self.window_needed, other.window_needed),
            self.markup_documents + other.markup_documents,
            self.mentioning_documents + other.mentioning_documents,
            self.documents + other.documents,
            self.empty_documents + other.empty_documents,
        )
