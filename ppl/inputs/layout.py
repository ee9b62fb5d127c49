"""A layout is a shape matched to the fields of one input. It reads each row into the standard form of its kind.

Run folders store a checksum of that form, so its keys and their order are part of their format.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from ppl.errors import BadRowError, PplError, option
from ppl.inputs import fields, shapes
from ppl.inputs.chats import BESIDE_CHAT, holds_messages
from ppl.inputs.documents import BESIDE_IDS, Place, is_sequence
from ppl.inputs.fields import find_field, fold_name, nan_as_null, quote_name
from ppl.inputs.groups import find_group_field, read_group
from ppl.inputs.items import IF_MISSING, NOT_AN_ITEM, are_whole_chats, find_unread_fields
from ppl.inputs.readers.options import ReadOptions, Template, split_template
from ppl.inputs.rows import Row
from ppl.inputs.shapes import Kind, Mode, Shape

# A file whose only field has one of these names lacks its text column, or needs `chat`.
_NEVER_TEXT = ("id", "messages")
# Returns a field's value by its name, or raises BadRowError.
GetValue = Callable[[str], Any]


@dataclass(frozen=True)
class Layout:
    """The fields to read from each row, spelled as the input spells them."""

    kind: Kind
    scored: tuple[str, ...]
    # None for Python objects. Their values are taken as they are, where those of a file are checked and parsed.
    options: ReadOptions | None
    prompt: Template = ()
    answer: str | None = None
    # The fields that go with token ids or with a chat, such as "labels" and "tools".
    extras: tuple[str, ...] = ()
    # The fields that look like an item's missing prompt or answer, each after its role.
    unread: tuple[tuple[str, str], ...] = ()
    id: str | None = None
    # For each of `group_by`: the field that holds it, if there is one, and the keys that lead to it from there.
    groups: tuple[tuple[str | None, Sequence[str]], ...] = ()
    # Whether the scored field was chosen because it is the only one, and not by its name.
    guessed: bool = False

    @cached_property
    def names(self) -> list[str]:
        prompts, groups = (name for _, name in self.prompt), (name for name, _ in self.groups)
        names = dict.fromkeys((*self.scored, *prompts, self.answer, self.id, *self.extras, *groups))
        return [name for name in names if name is not None]

    @cached_property
    def lists(self) -> tuple[str, ...]:
        """The fields that must hold lists."""
        return {"chat": self.scored, "ids": self.scored + self.extras}.get(self.kind, ())

    def read_row(self, get: GetValue, place: Place) -> Row:
        try:
            kind, content = self.read_content(get, place)
            id = None if self.id is None else fields.as_id(get(self.id))
            groups = [name and read_group(get(name), path) for name, path in self.groups]
            return Row(content, place, id, tuple(groups), kind)
        except BadRowError as error:
            return Row(error, place)

    def read_content(self, get: GetValue, place: Place) -> tuple[Kind, Any]:
        extras = {fold_name(name): nan_as_null(get(name)) for name in self.extras} if self.extras else {}
        if self.kind == "item":
            return "item", self._read_item(get, place) | extras
        name = self.scored[0]
        value = nan_as_null(get(name))
        if self.kind == "completion":
            return self._read_completion(self._read_prompt(get), self._read_turns(value, name), extras)
        if self.kind == "chat":
            if isinstance(value := self._read_turns(value, name), str) and self.options:
                raise BadRowError(
                    f"this row has text in place of a list of messages. If that is the assistant's turn, give "
                    f"the user's with {option('prompt_field')} or {option('prompt')}."
                )
            return "chat", {"messages": value} | extras
        if not self.options:
            return self.kind, value if self.kind == "text" else {"input_ids": value} | extras
        is_like_ids = isinstance(value, list) and all(type(first) is int for first in value[:1])
        if self.kind == "text" and not is_like_ids:
            return "text", fields.as_text(value, name)
        if value and isinstance(value, str):
            raise BadRowError(f"the field {quote_name(name)} holds text. Save it as a list of token ids.")
        # A single number under "labels" is the class of the row, and not a label for each token.
        extras = {name: extra for name, extra in extras.items() if not isinstance(extra, int | float)}
        return "ids", {"input_ids": [] if value in (None, "") else value} | extras

    def _read_completion(self, prompt: Any, completion: Any, extras: dict[str, Any]) -> tuple[Kind, Any]:
        if self.options and self.options.chat and isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        content = {"prompt": prompt, "completion": completion}
        if holds_messages(prompt) or holds_messages(completion):
            return "reply", content | extras
        if not self.prompt:
            raise BadRowError(f'a mapping with text in "{self.scored[0]}" needs a "prompt" too.')
        return "completion", content

    def _read_item(self, get: GetValue, place: Place) -> dict[str, Any]:
        values = ((name, get(name)) for name in self.scored)
        choices = [
            self._read_turns(value, name) if isinstance(value, str) else value for name, value in values
        ]
        # An answer may name its choice's field, as in MMLU's columns A to D. A number still counts from 0.
        labels = [None if name.isdigit() else name for name in self.scored]
        item = {
            "prompt": self._read_prompt(get),
            "choices": {"text": choices, "label": labels} if len(choices) > 1 else fields.as_list(choices[0]),
            "answer": get(self.answer) if self.answer else 0,
            "chat": bool(self.options and self.options.chat),
        }
        for role, name in self.unread:
            if role == "answer" or not are_whole_chats(item):
                # Every row has this fault, so it is not one to skip.
                raise PplError(f"{place}: {self._describe_unread(role, name)}")
        return item

    def _describe_unread(self, role: str, name: str) -> str:
        if self.options:
            to_read, to_leave = f"use {option(f'{role}_field', name)}", f"use {option(f'{role}_field', '')}"
        else:
            to_read = f'rename it to "{role}"'
            to_leave = 'add "answer": 0' if role == "answer" else 'add "prompt": ""'
        return (
            f"the field {quote_name(name)} looks like the {role}. To read it, {to_read}. "
            f"If {IF_MISSING[role]}, {to_leave}."
        )

    def _read_prompt(self, get: GetValue) -> Any:
        if not self.prompt:
            return None
        (text, name), *others = self.prompt
        if name and not text and not others:
            return self._read_turns(nan_as_null(get(name)), name)
        return "".join(
            text + (fields.as_prompt_text(get(name), name) if name else "") for text, name in self.prompt
        )

    def _read_turns(self, value: Any, name: str) -> Any:
        """Read a text or a list of messages. A table of chats or of items may hold that list written out."""
        if not self.options:
            return value
        if self.options.chat or self.kind == "item":
            value = fields.as_messages(value, name, self.options.strict)
        is_chat = holds_messages(value) or (self.options.chat and isinstance(value, list))
        return value if is_chat else fields.as_text(value, name)


def find_layout(names: Iterable[str], options: ReadOptions) -> Layout:
    """Match the fields of a file or a data set to a shape, in any letter case."""
    # pandas saves its index under no name in CSV, and under this one in Parquet.
    names = [name for name in names if name.strip() and not name.startswith("__index_level_")]
    id = fields.require_field(options.id_field, names, "id_field")
    keyword = "prompt_field" if options.prompt is None else "prompt"
    prompt = tuple((text, fields.require_field(name, names, keyword)) for text, name in options.prompt_parts)
    groups = tuple(find_group_field(name, names) for name in options.group_by)
    # A prompt may quote an item's choices, but not its own completion.
    free = [name for name in names if options.choices or all(name != used for _, used in prompt)]
    shape = next(
        (each for each in shapes.list_shapes(options) if each.fits(partial(find_field, names=free))), None
    )
    guessed = shape is None
    if shape is None:
        free = [name for name in free if name != id]
        shape = _guess_shape(free, names, options)
    answer = fields.require_field(options.answer_field or None, names, "answer_field")
    layout = _assign_fields(shape, free, find_field, options, prompt, answer)
    if layout.kind == "completion" and not layout.prompt:
        layout = replace(layout, kind="chat")
    return replace(layout, id=id, groups=groups, guessed=guessed)


def _guess_shape(free: list[str], names: list[str], options: ReadOptions) -> Shape:
    """Take the only field of rows that fit no shape, or else refuse them."""
    for name in options.choices:
        fields.require_field(name, names, "choices")
    if options.field is None and len(free) == 1 and fold_name(free[0]) not in _NEVER_TEXT:
        return shapes.list_shapes(replace(options, field=free[0]))[-1]
    known, hint = set(map(fold_name, names)), ""
    if any(shape.kind == "chat" and shape.fits(known.__contains__) for shape in shapes.SHAPES):
        hint = f", or use {option('chat', True)}"
    elif "prompt" in known:
        hint = f", and give it its prompt with {option('prompt_field', 'prompt')}"
    raise fields.no_field_error(shapes.list_scored_fields(options)[0], names, "field", hint)


def _assign_fields(
    shape: Shape,
    names: Sequence[str],
    find: Callable[[str, Sequence[str]], str | None],
    options: ReadOptions | None = None,
    prompt: Template = (),
    answer: str | None = None,
) -> Layout:
    """Give each role of a shape its field. `prompt` and `answer` are those that flags name."""
    scored = tuple(str(find(name, names)) for name in shape.scored)
    others = [name for name in names if name not in scored]
    if shape.prompt:
        prompt = tuple((text, name and find(name, names)) for text, name in split_template(shape.prompt))
    elif shape.prompt is None and shape.kind in ("completion", "item") and (name := find("prompt", others)):
        prompt = (("", name),)
    beside = {"text": (), "ids": BESIDE_IDS}.get(shape.kind, BESIDE_CHAT)
    extras = tuple(filter(None, (find(name, others) for name in beside)))
    if shape.kind != "item":
        return Layout(shape.kind, scored, options, prompt, None, extras)
    if shape.answer != "":
        answer = find(shape.answer or "answer", others)
    unread = find_unread_fields(
        [name for name in others if name != answer and all(name != used for _, used in prompt)],
        scored[0],
        prompt=bool(prompt) or shape.prompt == "",
        answer=bool(answer) or shape.answer == "",
    )
    return Layout("item", scored, options, prompt, answer, extras, tuple(unread))


def standardize_row(row: Row, mode: Mode) -> tuple[Kind, Any]:
    """Return a row's kind and its standard form. A reader has decided both, but each Python object has its own."""
    content = row.content
    if row.kind:
        return row.kind, content
    if isinstance(content, Mapping):
        return _find_python_layout(tuple(content), mode).read_content(content.get, row.place)
    if mode is Mode.PYTHON_ITEM or not is_sequence(content):
        return "text", content
    # A bare sequence is a chat's messages, or token ids.
    first = next(iter(content), None)
    if isinstance(first, str):
        raise BadRowError(
            "a list of strings is not a document. Give a string, token ids, "
            'or {"prompt": ..., "completion": ...}.'
        )
    return ("chat", {"messages": content}) if isinstance(first, Mapping) else ("ids", {"input_ids": content})


@lru_cache(maxsize=64)
def _find_python_layout(names: tuple[str, ...], mode: Mode) -> Layout:
    if shape := shapes.find_python_shape(names, mode):
        return _assign_fields(shape, names, lambda name, among: name if name in among else None)
    if mode is Mode.PYTHON_ITEM:
        raise BadRowError(NOT_AN_ITEM)
    raise BadRowError(
        'a mapping needs "text", "input_ids", "messages", "conversations", or "prompt" with "completion" or '
        f'"chosen"; this one has {", ".join(map(repr, names)) or "no key"}.'
    )


def read_objects(values: Iterable[tuple[Any, Place]], options: ReadOptions) -> Iterator[Row]:
    """Read rows that each name their own fields, as in JSON. All must score the same field as the first."""
    get_layout = lru_cache(maxsize=64)(partial(_find_object_layout, options))
    first = None
    for value, place in values:
        if value is None or isinstance(value, BadRowError):
            yield Row(value, place, kind="text")
            continue
        try:
            layout = get_layout(tuple(value) if isinstance(value, Mapping) else None)
        except BadRowError as error:
            yield Row(error, place)
            continue
        row = layout.read_row((value if isinstance(value, Mapping) else {"": value}).get, place)
        if not isinstance(row.content, BadRowError):
            first = first or layout
            if layout is not first and fold_name(layout.scored[0]) != fold_name(first.scored[0]):
                row = _refuse_other_field(first, layout, place)
        yield row


def _find_object_layout(options: ReadOptions, names: tuple[str, ...] | None) -> Layout:
    if names is not None:
        return find_layout(names, options)
    prompts = (name for _, name in options.prompt_parts)
    if name := next(filter(None, (options.field, *options.choices, *prompts, options.id_field)), None):
        raise BadRowError(f"this row is not an object, so it has no field {quote_name(name)}.")
    # A bare string or list is the document itself.
    return Layout("chat" if options.chat else "text", ("",), options, guessed=True)


def _refuse_other_field(first: Layout, layout: Layout, place: Place) -> Row:
    here, before = (quote_name(name) if name else "no field" for name in (layout.scored[0], first.scored[0]))
    cause = f"this row has its document in {here}, and the rows before it in {before}."
    if first.guessed and not layout.guessed:
        # The earlier rows are the wrong ones, so skipping this one and all like it would keep the wrong text.
        raise PplError(f"{place}: {cause} Choose one with {option('field')}.")
    return Row(BadRowError(f"{cause} Give every row the same field."), place)
