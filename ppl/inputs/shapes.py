"""The shapes that a row may have, and the documents that each stands for. Files and Python share them."""

from collections.abc import Mapping
from typing import Any

from ppl.errors import BadRowError
from ppl.inputs.chats import Chat, ChatReading, chat_of
from ppl.inputs.documents import Document, completion_document, ids_documents, is_sequence, utf8

CHAT_FIELDS = ("messages", "conversations")
# What answers a "prompt" in TRL's files. Of a pair of answers, the first is scored unless another is named.
ANSWER_FIELDS = ("completion", "chosen", "rejected")


def read_row(content: Any, index: int, id: str | None, reading: ChatReading) -> Chat | list[Document]:
    """A chat, which a template has yet to write, or else documents that are numbered from `index`."""
    if isinstance(content, Document):
        return [content]
    if is_sequence(content):
        content = _named(content)
    if not isinstance(content, Mapping):
        return [Document(index, "text", utf8(content), id=id)]
    if "input_ids" in content:
        return ids_documents(index, content, id)
    if "messages" in content:
        return chat_of(content, content["messages"], None, reading)
    if "text" in content and not ("prompt" in content and "completion" in content):
        return [Document(index, "text", utf8(content["text"]), id=id)]
    if "conversations" in content:
        return chat_of(content, content["conversations"], None, reading)
    if name := next((name for name in ANSWER_FIELDS if name in content), None):
        prompt, answer = content.get("prompt"), content[name]
        if holds_messages(prompt) or holds_messages(answer):
            return chat_of(content, answer, prompt, reading)
        if "prompt" in content:
            return [completion_document(index, prompt, answer, id)]
    raise BadRowError(
        'a mapping needs "text", "input_ids", "messages", "conversations", or "prompt" with "completion" or '
        f'"chosen"; this one has {", ".join(map(repr, content)) or "no key"}.'
    )


def holds_messages(value: Any) -> bool:
    first = next(iter(value), None) if is_sequence(value) else value
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def is_one_row(fields: Mapping[str, Any]) -> bool:
    """Whether this is one completion or one chat, rather than columns of them."""
    if isinstance(chat := fields.get("messages"), list) and all(isinstance(each, Mapping) for each in chat):
        return True
    return any(holds_messages(fields.get(name)) for name in (*CHAT_FIELDS, *ANSWER_FIELDS)) or any(
        isinstance(fields.get(name), str) for name in ANSWER_FIELDS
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
