"""Earlier versions gave some documents other ids or windows. A run of theirs stands if it has no such document."""

from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from ppl.checkpoints.locating import Checkpoint
from ppl.inputs.documents import Document
from ppl.scoring.track import Track
from ppl.scoring.window_table import WindowTable
from ppl.storage.manifest import stored_rules
from ppl.tokenizing.encoder import Encoder
from ppl.tokenizing.ids import takes_bos, tokenize, was_misread_in_format_1


class EarlierReading:
    """How an earlier version read the text of one track, whose settings it saved as `stored`."""

    def __init__(self, track: Track, stored: dict[str, Any], format: int) -> None:
        self._track, self._format = track, format
        self._tokenizer, self._rules = track.tokenizer, stored_rules(stored)
        self.encoder = _earlier_encoder(track, stored, format)
        if self.encoder is not None:
            self._tokenizer = replace(track.tokenizer, source=self.encoder)

    def misread(self, documents: list[Document]) -> Document | None:
        """The first of these that it read otherwise."""
        track = self._track
        for document in documents if self._format == 1 else ():
            if was_misread_in_format_1(document, track.tokenizer, track.rules):
                return document
        suspects = list(filter(self._may_differ, documents))
        if suspects and self._differ(suspects):
            return next(document for document in suspects if self._differ([document]))
        return None

    def _may_differ(self, document: Document) -> bool:
        """Tokenizing is slow, and most documents need none."""
        rules = self._track.rules
        if document.kind != "text" and document.size >= rules.window and rules.prompted_window:
            return True
        if not document.text:
            return False
        encoder = self._track.tokenizer.encoder
        return bool(
            self.encoder
            or takes_bos(encoder, rules) != takes_bos(encoder, self._rules)
            or (document.kind != "chat" and encoder.spelled_special.search(document.text))
        )

    def _differ(self, documents: list[Document]) -> bool:
        readings = (self._tokenizer, self._rules), (self._track.tokenizer, self._track.rules)
        earlier, present = (
            WindowTable(tokenize(documents, tokenizer, rules), rules, 0) for tokenizer, rules in readings
        )
        return earlier.digest() != present.digest()


def _earlier_encoder(track: Track, stored: dict[str, Any], format: int) -> Encoder | None:
    """The tokenizer that transformers builds, if the run was scored with that and not with today's."""
    name, present = track.models[0].name, track.tokenizer.encoder_if_any
    digest, *_ = stored["tokenizer"] or [None]
    if present is None:
        return None
    earlier = present.rebuilt
    if format == 1 and name.lower().endswith(".gguf") and digest not in (None, present.digest):
        checkpoint = Checkpoint(name)
        with checkpoint.explaining_errors("tokenizer"):
            path = checkpoint.gguf_paths()[0].absolute()
            earlier = Encoder.of(AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name))
    return earlier if earlier and earlier.digest == digest else None
