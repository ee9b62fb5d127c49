"""One pass over the input: its documents in numbered units, and what is known of them so far."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ppl.core.protocols import Protocol
from ppl.core.signature import DIGEST_CHARACTERS
from ppl.errors import BadRowError, PplError
from ppl.inputs.documents import Document, completion_document, ids_document, is_sequence, utf8
from ppl.inputs.rows import Row, as_source
from ppl.tokenizing.chat import ChatTemplate

# Saved runs number their work by these, so they are part of the folder's format.
# Units start small, for an early first result, and double to a size that sorts well into batches.
_FIRST_UNIT_BYTES = 1 << 14
_FIRST_UNIT_DOCUMENTS = 64
_UNIT_DOUBLINGS = 6


@dataclass(frozen=True)
class Unit:
    """Neighbouring documents. Units depend on the text alone, not on tokenizer, batch size or processes."""

    number: int
    documents: list[Document]
    # The size of the corpus before this unit, and of the unit.
    start: int
    size: int
    # Of the corpus up to this unit's end.
    digest: str


class Corpus:
    def __init__(self, texts: Any, protocol: Protocol, chat: Callable[[], ChatTemplate]) -> None:
        self._source = as_source(texts)
        self._protocol = protocol
        self._chat = chat
        self._scored_hash = hashlib.sha256()
        self._layout_hash = hashlib.sha256()
        self._exhausted = False
        self.size = 0
        self.documents = 0
        self.unit_count = 0
        self.skipped_rows = 0
        self.kinds: set[str] = set()

    @property
    def text_digest(self) -> str:
        """Leaves out empty documents, which change no figure."""
        return self._scored_hash.hexdigest()[:DIGEST_CHARACTERS]

    @property
    def digest(self) -> str:
        """Of all that a saved run holds: the texts, their rows and their ids."""
        return hashlib.sha256(self._scored_hash.digest() + self._layout_hash.digest()).hexdigest()

    def estimated_size(self) -> float | None:
        fraction = 1.0 if self._exhausted else self._source.fraction()
        return self.size / fraction if fraction else None

    def units(self) -> Iterator[Unit]:
        start = 0
        documents: list[Document] = []
        for document in self._prepared():
            documents.append(document)
            self._count(document)
            doublings = min(self.unit_count, _UNIT_DOUBLINGS)
            if (
                self.size - start >= _FIRST_UNIT_BYTES << doublings
                or len(documents) == _FIRST_UNIT_DOCUMENTS << doublings
            ):
                yield self._unit(documents, start)
                start, documents = self.size, []
        self._exhausted = True
        if documents:
            yield self._unit(documents, start)

    def read_through(self) -> None:
        for _ in self.units():
            pass

    def _unit(self, documents: list[Document], start: int) -> Unit:
        self.unit_count += 1
        return Unit(self.unit_count - 1, documents, start, self.size - start, self.digest)

    def _count(self, document: Document) -> None:
        self.documents += 1
        self._layout_hash.update(f"{document.index} {document.size} {document.id!a} ".encode())
        if document.size:
            self.size += document.size
            self.kinds.add(document.kind)
            self._scored_hash.update(document.fingerprint())

    def _prepared(self) -> Iterator[Document]:
        documents = self._documents()
        if self._source.join or self._protocol.text == "joined":
            documents = _joined(documents)
        if self._protocol.text == "single":
            documents = _single(documents, self._protocol.name)
        return documents

    def _documents(self) -> Iterator[Document]:
        for index, row in enumerate(self._source.rows()):
            try:
                yield self._document(index, row)
            except BadRowError as error:
                if not self._source.skip_bad_rows:
                    raise BadRowError(f"{row.where}: {error}") from None
                self.skipped_rows += 1

    def _document(self, index: int, row: Row) -> Document:
        content, id = row.content, row.id
        if isinstance(content, BadRowError):
            raise content
        if is_sequence(content):
            content = _named(content)
        if not isinstance(content, Mapping):
            return Document(index, "text", utf8(content), id=id)
        if "input_ids" in content:
            return ids_document(index, content, id)
        if "messages" in content:
            return self._chat().document(index, content["messages"], id)
        if "prompt" in content and "completion" in content:
            return completion_document(index, content["prompt"], content["completion"], id)
        if "text" in content:
            return Document(index, "text", utf8(content["text"]), id=id)
        raise BadRowError(
            'a mapping needs "text", "input_ids", "messages", or "prompt" and "completion"; '
            f"this one has {', '.join(map(repr, content)) or 'no key'}."
        )


def _named(sequence: Any) -> Mapping[str, Any]:
    """A bare sequence is a chat's messages, or token ids."""
    first = next(iter(sequence), None)
    if isinstance(first, str):
        raise BadRowError(
            "a list of strings is not a document. Give a string, token ids, "
            'or {"prompt": ..., "completion": ...}.'
        )
    return {"messages" if isinstance(first, Mapping) else "input_ids": sequence}


def _joined(documents: Iterator[Document]) -> Iterator[Document]:
    texts, ids = bytearray(), []
    count = 0
    for count, document in enumerate(documents, 1):
        if document.ids is not None and document.mask is None:
            ids.append(document.ids)
        elif document.kind == "text":
            texts += b"\n\n" * (count > 1) + document.text
        else:
            raise PplError("Only plain texts or plain token ids can be joined, not prompts, chats or labels.")
    if ids and len(ids) < count:
        raise PplError("Texts and token ids cannot be joined into one document. Give one kind.")
    if ids:
        yield Document(0, "ids", ids=np.concatenate(ids))
    elif count:
        text = bytes(texts)
        del texts
        yield Document(0, "text", text)


def _single(documents: Iterator[Document], protocol: str) -> Iterator[Document]:
    first = list(islice((document for document in documents if document.size), 2))
    if len(first) > 1:
        raise PplError(
            f"The {protocol} protocol scores one document, and there are more. Give one file, or use --join."
        )
    for document in first:
        yield replace(document, text=document.text.removesuffix(b"\n"))
