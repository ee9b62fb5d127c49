"""Earlier versions gave some documents other ids or windows. A run of theirs stands if it has no such document."""

from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from ppl.checkpoints.locating import Checkpoint
from ppl.inputs.documents import Document
from ppl.scoring.run import Run
from ppl.scoring.window_table import WindowTable
from ppl.storage.manifest import stored_rules
from ppl.tokenizing.ids import takes_bos, tokenize, was_misread_in_format_1
from ppl.tokenizing.tokenizer import TextTokenizer


class EarlierReading:
    """How an earlier version read the text of one run, whose settings it saved as `stored`."""

    def __init__(self, run: Run, stored: dict[str, Any], format: int) -> None:
        self._run, self._format = run, format
        self._tokenizer, self._rules = run.tokenizer, stored_rules(stored)
        self.tokenizer = _earlier_tokenizer(run, stored, format)
        if self.tokenizer is not None:
            self._tokenizer = replace(run.tokenizer, source=self.tokenizer)

    def misread(self, documents: list[Document]) -> Document | None:
        """The first of these that it read otherwise."""
        run = self._run
        for document in documents if self._format == 1 else ():
            if was_misread_in_format_1(document, run.tokenizer, run.rules):
                return document
        suspects = list(filter(self._may_differ, documents))
        if suspects and self._differ(suspects):
            return next(document for document in suspects if self._differ([document]))
        return None

    def _may_differ(self, document: Document) -> bool:
        """Tokenizing is slow, and most documents need none."""
        rules = self._run.rules
        if document.kind != "text" and document.size >= rules.window and rules.prompted_window:
            return True
        if not document.text:
            return False
        tokenizer = self._run.tokenizer.loaded
        return bool(
            self.tokenizer
            or takes_bos(tokenizer, rules) != takes_bos(tokenizer, self._rules)
            or (document.kind != "chat" and tokenizer.spelled_special.search(document.text))
        )

    def _differ(self, documents: list[Document]) -> bool:
        readings = (self._tokenizer, self._rules), (self._run.tokenizer, self._run.rules)
        earlier, present = (
            WindowTable(tokenize(documents, tokenizer, rules), rules, 0) for tokenizer, rules in readings
        )
        return earlier.digest() != present.digest()


def _earlier_tokenizer(run: Run, stored: dict[str, Any], format: int) -> TextTokenizer | None:
    """The tokenizer that transformers builds, if the run was scored with that and not with today's."""
    name, present = run.models[0].name, run.tokenizer.loaded_if_any
    digest, *_ = stored["tokenizer"] or [None]
    if present is None:
        return None
    earlier = present.rebuilt
    if format == 1 and name.lower().endswith(".gguf") and digest not in (None, present.digest):
        checkpoint = Checkpoint(name)
        with checkpoint.explaining_errors("tokenizer"):
            path = checkpoint.gguf_paths()[0].absolute()
            earlier = TextTokenizer.of(AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name))
    return earlier if earlier and earlier.digest == digest else None
