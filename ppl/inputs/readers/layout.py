"""Which fields of a row hold its document, and how their values become a `Row`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from ppl.errors import BadRowError, PplError, option
from ppl.inputs.chats import BESIDE_CHAT
from ppl.inputs.documents import BESIDE_IDS, Place
from ppl.inputs.groups import group_value
from ppl.inputs.items import IF_MISSING, are_whole_chats, unread_fields
from ppl.inputs.readers.fields import find_field, folded, found_fields, no_field, quoted, required_field
from ppl.inputs.readers.options import TOKEN_IDS, ReadOptions
from ppl.inputs.readers.values import as_id, as_list, as_messages, as_prompt_text, as_text
from ppl.inputs.rows import Row, nan_as_null
from ppl.inputs.shapes import ANSWER_FIELDS, holds_messages

# A file whose only field has one of these names lacks its text column, or needs `chat`.
_NEVER_TEXT = ("id", "messages")


@dataclass(frozen=True)
class Layout:
    """The fields to read from each row, spelled as the file spells them."""

    document: str
    # Pieces of fixed text, each with the field that follows it.
    prompt: tuple[tuple[str, str | None], ...] = ()
    id: str | None = None
    chat: bool = False
    # The fields that go with token ids or with a chat, such as "labels" and "tools".
    extras: tuple[str, ...] = ()
    # Whether `document` was chosen because it is the only field, and not by its name.
    guessed: bool = False
    # For each of `group_by`: the field that holds it, if there is one, and the keys that lead to it from there.
    groups: tuple[tuple[str | None, Sequence[str]], ...] = ()
    strict: bool = False

    @cached_property
    def names(self) -> list[str]:
        prompts, groups = (name for _, name in self.prompt), (name for name, _ in self.groups)
        names = dict.fromkeys((self.document, *prompts, self.id, *self.extras, *groups))
        return [name for name in names if name is not None]

    @cached_property
    def lists(self) -> list[str]:
        """The fields that must hold lists."""
        if self.chat or self.prompt:
            return [] if self.prompt else [self.document]
        return [self.document, *self.extras] if folded(self.document) == TOKEN_IDS else []

    def row(self, value_of: Callable[[str], Any], where: Place) -> Row:
        """`value_of` gives a field's value by its name, or raises BadRowError."""
        try:
            content, id = self._content(value_of), None if self.id is None else as_id(value_of(self.id))
            groups = [name and group_value(value_of(name), path) for name, path in self.groups]
            return Row(content, where, id, tuple(groups))
        except BadRowError as error:
            return Row(error, where)

    def _content(self, value_of: Callable[[str], Any]) -> Any:
        value = nan_as_null(value_of(self.document))
        extras = self._extras(value_of) if self.extras else {}
        if self.prompt:
            prompt, answer = self._prompt(value_of), self._turns(value, self.document)
            if self.chat and isinstance(answer, str):
                answer = [{"role": "assistant", "content": answer}]
            is_chat = holds_messages(prompt) or holds_messages(answer)
            return {"prompt": prompt, "completion": answer} | (extras if is_chat else {})
        if self.chat:
            if isinstance(value := self._turns(value, self.document), str):
                raise BadRowError(
                    f"this row has text in place of a list of messages. If that is the assistant's turn, give "
                    f"the user's with {option('prompt_field')} or {option('prompt')}."
                )
            return {"messages": value} | extras
        if not (self.lists or (isinstance(value, list) and all(type(first) is int for first in value[:1]))):
            return as_text(value, self.document)
        if value and isinstance(value, str):
            raise BadRowError(
                f"the field {quoted(self.document)} holds text. Save it as a list of token ids."
            )
        # A single number under "labels" is the class of the row, and not a label for each token.
        extras = {name: extra for name, extra in extras.items() if not isinstance(extra, int | float)}
        return {TOKEN_IDS: [] if value in (None, "") else value} | extras

    def _extras(self, value_of: Callable[[str], Any]) -> dict[str, Any]:
        return {folded(name): nan_as_null(value_of(name)) for name in self.extras}

    def _prompt(self, value_of: Callable[[str], Any]) -> Any:
        (text, name), *others = self.prompt
        if name and not text and not others:
            return self._turns(nan_as_null(value_of(name)), name)
        return "".join(
            text + (as_prompt_text(value_of(name), name) if name else "") for text, name in self.prompt
        )

    def _turns(self, value: Any, name: str) -> Any:
        """Text, or a list of messages. A chat's table may hold that list written out."""
        value = as_messages(value, name, self.strict) if self.chat else value
        is_chat = holds_messages(value) or (self.chat and isinstance(value, list))
        return value if is_chat else as_text(value, name)


@dataclass(frozen=True)
class ItemLayout(Layout):
    """The fields of a multiple-choice item. `document` is the first of `choices`."""

    choices: tuple[str, ...] = ()
    answer: str | None = None
    # The fields that look like a missing prompt or answer, each after its role.
    unread: tuple[tuple[str, str], ...] = ()

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*super().names, *self.choices, *filter(None, [self.answer])]))

    @cached_property
    def lists(self) -> list[str]:
        return []

    def row(self, value_of: Callable[[str], Any], where: Place) -> Row:
        row = super().row(value_of, where)
        for role, name in () if isinstance(row.content, BadRowError) else self.unread:
            if role == "answer" or not are_whole_chats(row.content):
                # Every row has this fault, so it is not one to skip.
                raise PplError(
                    f"{where}: the field {quoted(name)} looks like the {role}. To read it, use "
                    f"{option(f'{role}_field', name)}. If {IF_MISSING[role]}, use {option(f'{role}_field', '')}."
                )
        return row

    def _turns(self, value: Any, name: str) -> Any:
        return super()._turns(as_messages(value, name, self.strict), name)

    def _content(self, value_of: Callable[[str], Any]) -> Any:
        values = ((name, value_of(name)) for name in self.choices)
        choices = [self._turns(value, name) if isinstance(value, str) else value for name, value in values]
        # An answer may name its choice's field, as in MMLU's columns A to D. A number still counts from 0.
        labels = [None if name.isdigit() else name for name in self.choices]
        return self._extras(value_of) | {
            "prompt": self._prompt(value_of) if self.prompt else None,
            "choices": {"text": choices, "label": labels} if len(choices) > 1 else as_list(choices[0]),
            "answer": value_of(self.answer) if self.answer else 0,
            "chat": self.chat,
        }


def find_layout(names: Iterable[str], options: ReadOptions) -> Layout:
    # pandas saves its index under no name in CSV, and under this one in Parquet.
    names = [name for name in names if name.strip() and not name.startswith("__index_level_")]
    id = required_field(options.id_field, names, "id_field")
    keyword = "prompt_field" if options.prompt is None else "prompt"
    prompt = tuple((text, required_field(name, names, keyword)) for text, name in options.prompt_parts)
    groups = tuple(_group_field(name, names) for name in options.group_by)
    if options.choices:
        layout = ItemLayout("", prompt, id, options.chat, groups=groups, strict=options.strict)
        return _item_layout(layout, names, options)
    others = [name for name in names if all(name != used for _, used in prompt)]
    document = next(found_fields(options.document_fields, others), None)
    guessed = document is None
    if document is None:
        others = [name for name in others if name != id]
        if options.field is not None or len(others) != 1 or folded(others[0]) in _NEVER_TEXT:
            raise no_field(options.document_fields[0], names, "field")
        document = others[0]
    if options.chat and folded(document) in ANSWER_FIELDS:
        prompt = prompt or _default_prompt(names, options)
    beside = BESIDE_CHAT if options.chat or prompt else BESIDE_IDS if folded(document) == TOKEN_IDS else ()
    extras = tuple(found_fields(beside, [name for name in others if name != document]))
    return Layout(document, prompt, id, options.chat, extras, guessed, groups, options.strict)


def _item_layout(layout: ItemLayout, names: Sequence[str], options: ReadOptions) -> ItemLayout:
    choices = tuple(str(required_field(name, names, "choices")) for name in options.choices)
    others = [name for name in names if name not in choices]
    if options.answer_field is None:
        answer = find_field("answer", others)
    else:
        answer = required_field(options.answer_field or None, names, "answer_field")
    prompt = layout.prompt or _default_prompt(others, options)
    unread = unread_fields(
        [name for name in others if name != answer and all(name != used for _, used in prompt)],
        choices[0],
        prompt=bool(prompt) or options.prompt_field == "",
        answer=bool(answer) or options.answer_field == "",
    )
    layout = replace(
        layout, document=choices[0], prompt=prompt, extras=tuple(found_fields(BESIDE_CHAT, others))
    )
    return replace(layout, choices=choices, answer=answer, unread=tuple(unread))


def _default_prompt(names: Sequence[str], options: ReadOptions) -> tuple[tuple[str, str], ...]:
    return () if options.prompt_field == "" else tuple(("", name) for name in found_fields(["prompt"], names))


def _group_field(wanted: str, names: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """A dot leads into an object, unless it is part of a field's own name."""
    keys = wanted.split(".")
    for count in range(len(keys), 0, -1):
        if name := find_field(".".join(keys[:count]), names):
            return name, keys[count:]
    return None, ()


def object_rows(values: Iterable[tuple[Any, Place]], options: ReadOptions) -> Iterator[Row]:
    """From (value, where) pairs in which each row names its own fields. All must agree with the first."""
    layout_of = lru_cache(maxsize=64)(partial(_object_layout, options))
    first = None
    for value, where in values:
        if value is None or isinstance(value, BadRowError):
            yield Row(value, where)
            continue
        try:
            layout = layout_of(tuple(value) if isinstance(value, Mapping) else None)
        except BadRowError as error:
            yield Row(error, where)
            continue
        row = layout.row((value if isinstance(value, Mapping) else {"": value}).get, where)
        if not isinstance(row.content, BadRowError):
            first = first or layout
            if layout is not first and folded(layout.document) != folded(first.document):
                row = _disagreement(first, layout, where)
        yield row


def _object_layout(options: ReadOptions, names: tuple[str, ...] | None) -> Layout:
    if names is not None:
        return find_layout(names, options)
    prompts = (name for _, name in options.prompt_parts)
    for name in filter(None, (options.field, *options.choices, *prompts, options.id_field)):
        raise BadRowError(f"this row is not an object, so it has no field {quoted(name)}.")
    # A bare string or list is the document itself.
    return Layout("", chat=options.chat, guessed=True, strict=options.strict)


def _disagreement(first: Layout, layout: Layout, where: Place) -> Row:
    here, before = (quoted(each.document) if each.document else "no field" for each in (layout, first))
    cause = f"this row has its document in {here}, and the rows before it in {before}."
    if first.guessed and not layout.guessed:
        # The earlier rows are the wrong ones, so skipping this one and all like it would keep the wrong text.
        raise PplError(f"{where}: {cause} Choose one with {option('field')}.")
    return Row(BadRowError(f"{cause} Give every row the same field."), where)
