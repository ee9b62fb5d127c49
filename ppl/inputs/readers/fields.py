"""Which of a row's fields make its document."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppl.errors import BadRowError
from ppl.inputs.readers import limits
from ppl.inputs.rows import Row

TOKEN_IDS = "input_ids"
_BESIDE_TOKEN_IDS = ("labels", "attention_mask")
# Alone in a file, these mean a missing column or a missing flag.
_NEVER_TEXT = ("id", "messages")
_NAMES_SHOWN, _CHARACTERS_SHOWN = 12, 60


@dataclass(frozen=True)
class Columns:
    """The fields to read, spelled as the file spells them."""

    document: str
    prompt: str | None = None
    id: str | None = None
    chat: bool = False
    # "labels" and "attention_mask", each with its spelling.
    beside: tuple[tuple[str, str], ...] = ()
    # Whether `document` was taken for being the only field, and not for its name.
    only: bool = False

    @property
    def names(self) -> list[str]:
        names = (self.document, self.prompt, self.id, *(name for _, name in self.beside))
        return [name for name in dict.fromkeys(names) if name is not None]

    @property
    def lists(self) -> list[str]:
        """The fields that must hold lists."""
        if self.chat or folded(self.document) == TOKEN_IDS:
            return [self.document, *(name for _, name in self.beside)]
        return []

    def row(self, record: Mapping[str, Any], where: str) -> Row:
        try:
            return Row(self._content(record), where, None if self.id is None else _id(record[self.id]))
        except BadRowError as error:
            return Row(error, where)

    def _content(self, record: Mapping[str, Any]) -> Any:
        value = record[self.document]
        if self.chat:
            return {"messages": _messages(value)}
        if self.prompt is not None:
            prompt = _text(record[self.prompt], self.prompt)
            return {"prompt": prompt, "completion": _text(value, self.document)}
        if not (self.lists or _are_token_ids(value)):
            return _text(value, self.document)
        if value and isinstance(value, str):
            raise BadRowError(
                f"the field {quoted(self.document)} holds text. Save it as a list of token ids."
            )
        # A single number under "labels" is a class, not labels of tokens.
        beside = {key: record[name] for key, name in self.beside if not isinstance(record[name], int | float)}
        return {TOKEN_IDS: [] if value in (None, "") else value} | beside


@dataclass(frozen=True)
class Fields:
    """What the flags ask for."""

    field: str | None = None
    id_field: str | None = None
    prompt_field: str | None = None
    chat: bool = False

    @property
    def wanted(self) -> tuple[str, ...]:
        """Names for the document's field, best first."""
        if self.field is not None:
            return (self.field,)
        if self.chat:
            return ("messages",)
        # Beside a prompt and its completion, "text" tends to hold the two joined.
        return ("text", TOKEN_IDS) if self.prompt_field is None else ("completion", "text")

    def columns(self, names: Iterable[str]) -> Columns:
        # pandas saves its index under no name in CSV, and under this one in Parquet.
        names = [name for name in names if name.strip() and not name.startswith("__index_level_")]
        id = _required(self.id_field, names, "--id-field")
        prompt = _required(self.prompt_field, names, "--prompt-field")
        others = [name for name in names if name != prompt]
        document = next(filter(None, (_find(name, others) for name in self.wanted)), None)
        if document is None:
            others = [name for name in others if name != id]
            if self.field is not None or len(others) != 1 or folded(others[0]) in _NEVER_TEXT:
                raise _no_field(self.wanted[0], names, "--field")
            return Columns(others[0], prompt, id, self.chat, only=True)
        keys = _BESIDE_TOKEN_IDS if folded(document) == TOKEN_IDS else ()
        beside = tuple((key, name) for key in keys if (name := _find(key, names)))
        return Columns(document, prompt, id, self.chat, beside)


def folded(name: str) -> str:
    return name.strip().casefold()


def quoted(name: str) -> str:
    short = name if len(name) <= _CHARACTERS_SHOWN else name[:_CHARACTERS_SHOWN] + "…"
    return json.dumps(short, ensure_ascii=False).encode(errors="backslashreplace").decode()


def listed(names: Sequence[str]) -> str:
    shown = [quoted(name) for name in names[:_NAMES_SHOWN]]
    if len(names) > _NAMES_SHOWN:
        shown.append(f"{len(names) - _NAMES_SHOWN} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def _find(wanted: str, names: Sequence[str]) -> str | None:
    """The name as it is spelled, or else in any letter case."""
    found = [name for name in names if name == wanted] or [n for n in names if folded(n) == folded(wanted)]
    if len(found) > 1:
        raise BadRowError(f"the fields {listed(found)} could each be {quoted(wanted)}. Rename all but one.")
    return found[0] if found else None


def _required(wanted: str | None, names: Sequence[str], flag: str) -> str | None:
    if wanted is None:
        return None
    if name := _find(wanted, names):
        return name
    raise _no_field(wanted, names, flag)


def _no_field(wanted: str, names: Sequence[str], flag: str) -> BadRowError:
    if not names:
        return BadRowError(f"no field {quoted(wanted)}, nor any other.")
    has = "Its fields are" if len(names) > 1 else "Its only field is"
    chat = ", or use --chat" if flag == "--field" and "messages" in map(folded, names) else ""
    return BadRowError(f"no field {quoted(wanted)}. {has} {listed(names)}; choose one with {flag}{chat}.")


def _text(value: object, name: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        if len(value) > limits.ROW_CHARACTERS:
            raise limits.row_too_large()
        return value
    subject = f"the field {quoted(name)}" if name else "this row"
    if isinstance(value, list) and value and isinstance(value[0], Mapping) and "role" in value[0]:
        raise BadRowError(f"{subject} holds messages, not text. Score them with --chat.")
    if isinstance(value, list | Mapping):
        kind = "a list" if isinstance(value, list) else "an object"
        raise BadRowError(f"{subject} holds {kind}, not text. Save each document as a row of its own.")
    raise BadRowError(f"{subject} holds {value!r:.60}, not text.")


def _are_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(first) is int for first in value[:1])


def _messages(value: Any) -> Any:
    """Parquet gives every message the keys of all the others, as nulls, and templates look for keys."""
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        return value
    return [{k: v for k, v in message.items() if v is not None or k == "content"} for message in value]


def _id(value: object) -> str | None:
    if value is None:
        return None
    id = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
    try:
        id.encode()
    except UnicodeEncodeError:
        raise BadRowError("its id holds a lone surrogate, which is not text.") from None
    return id
