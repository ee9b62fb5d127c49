"""The table of row shapes, which says what a row with certain fields stands for. Files and Python share it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any, Literal

from ppl.errors import BadRowError, option
from ppl.inputs.chats import Chat, ChatReading, holds_messages, read_chat
from ppl.inputs.documents import Document, make_ids_documents, utf8
from ppl.inputs.fields import fold_name
from ppl.inputs.readers.options import ReadOptions, split_template

# A "reply" is a completion whose prompt or whose own text is a list of messages. Only its values show that.
Kind = Literal["text", "ids", "chat", "completion", "reply", "item"]


class Mode(Flag):
    """How rows are given: in a file with certain flags, or as Python objects."""

    NO_FLAGS = auto()
    CHAT = auto()
    CHAT_WITH_FIELD = auto()
    PROMPT_FIELD = auto()
    PROMPT_TEMPLATE = auto()
    CHOICES = auto()
    PYTHON = auto()
    PYTHON_ITEM = auto()
    ANY_COMPLETION = CHAT | PROMPT_FIELD | PROMPT_TEMPLATE | PYTHON


@dataclass(frozen=True)
class Shape:
    """A set of fields that belong together, and the role of each."""

    kind: Kind
    # The field to score. An item has one that lists its choices, or one for each choice.
    scored: tuple[str, ...]
    modes: Mode
    # A template, as `--prompt` takes it, and the field with an item's right choice. For both, "" says that there
    # is none, and None stands for the field "prompt" or "answer", if the row has it.
    prompt: str | None = None
    answer: str | None = None
    # A row with all of these fields has another shape.
    unless: tuple[str, ...] = ()

    def fits(self, has_field: Callable[[str], object]) -> bool:
        """Tell whether a row has every field that this shape names."""
        in_prompt = [name for _, name in split_template(self.prompt)] if self.prompt else []
        if self.unless and all(map(has_field, self.unless)):
            return False
        return all(map(has_field, [*self.scored, *filter(None, [*in_prompt, self.answer])]))


# A row has the first shape of its mode that fits it.
SHAPES = [
    Shape("text", ("text",), Mode.NO_FLAGS),
    Shape("ids", ("input_ids",), Mode.NO_FLAGS | Mode.PYTHON),
    Shape("chat", ("messages",), Mode.CHAT | Mode.PYTHON),
    # Beside a prompt and a completion, "text" usually holds both of them joined.
    Shape("text", ("text",), Mode.PYTHON, unless=("prompt", "completion")),
    Shape("chat", ("conversations",), Mode.CHAT | Mode.PYTHON),
    Shape("completion", ("completion",), Mode.ANY_COMPLETION),
    Shape("completion", ("text",), Mode.PROMPT_FIELD),
    Shape("completion", ("output",), Mode.PROMPT_TEMPLATE),
    Shape("completion", ("response",), Mode.PROMPT_TEMPLATE),
    Shape("completion", ("chosen",), Mode.ANY_COMPLETION),
    Shape("completion", ("text",), Mode.PROMPT_TEMPLATE),
    Shape("completion", ("rejected",), Mode.CHAT_WITH_FIELD | Mode.PYTHON),
    Shape("item", ("choices",), Mode.CHOICES | Mode.PYTHON_ITEM),
    Shape("item", ("chosen", "rejected"), Mode.PYTHON_ITEM),
]


def list_shapes(options: ReadOptions) -> list[Shape]:
    """List the shapes that a file's rows may have, best first. What a flag names overrides what a shape names."""
    # `kind` is that of a named field which is in no shape.
    kind: Kind
    if options.choices:
        kind, mode = "item", Mode.CHOICES
    elif options.prompt_parts:
        kind, mode = "completion", Mode.PROMPT_FIELD if options.prompt is None else Mode.PROMPT_TEMPLATE
    elif options.chat:
        kind, mode = "chat", Mode.CHAT if options.field is None else Mode.CHAT | Mode.CHAT_WITH_FIELD
    else:
        kind, mode = "text", Mode.NO_FLAGS
    shapes = [shape for shape in SHAPES if shape.modes & mode]
    named = options.choices if options.field is None else (options.field,)
    # "choices" is the default of `ppl choose`, so it rules out no shape.
    if named and options.choices != ("choices",):
        known = [shape for shape in shapes if shape.scored == tuple(map(fold_name, named))]
        shapes = [*(replace(shape, scored=named) for shape in known), Shape(kind, named, mode)]
    if options.prompt is not None or options.prompt_field is not None:
        shapes = [replace(shape, prompt="") for shape in shapes]
    if options.answer_field is not None:
        shapes = [replace(shape, answer="") for shape in shapes]
    return shapes


def list_scored_fields(options: ReadOptions) -> list[str]:
    """List the names that the field to score may have in a file, best first."""
    return [shape.scored[0] for shape in list_shapes(options)]


def find_python_shape(names: Collection[str], mode: Mode) -> Shape | None:
    return next((shape for shape in SHAPES if shape.modes & mode and shape.fits(names.__contains__)), None)


def is_one_row(fields: Mapping[str, Any]) -> bool:
    """Tell whether a Python mapping is one completion or one chat, rather than columns of them."""
    for shape in SHAPES:
        if Mode.PYTHON not in shape.modes:
            continue
        value = fields.get(shape.scored[0])
        is_list = isinstance(value, list) and all(isinstance(each, Mapping) for each in value)
        if shape.kind == "chat" and (is_list or holds_messages(value)):
            return True
        if shape.kind == "completion" and (isinstance(value, str) or holds_messages(value)):
            return True
    return False


def make_documents(
    kind: Kind, content: Any, index: int, id: str | None, reading: ChatReading
) -> Chat | list[Document]:
    """Turn a row's standard form into a chat, which a template has yet to write, or documents numbered from `index`."""
    match kind:
        case "text":
            return [Document(index, "text", utf8(content), id=id)]
        case "ids":
            return make_ids_documents(index, content, id)
        case "completion":
            prompt = utf8(content["prompt"])
            text = prompt + utf8(content["completion"])
            return [Document(index, "completion", text, spans=((len(prompt), len(text)),), id=id)]
        case "chat":
            return read_chat(content, content["messages"], None, reading)
        case "reply":
            return read_chat(content, content["completion"], content["prompt"], reading)
    raise BadRowError(
        f"this is a multiple-choice item. Pass it to `choose`, or leave out {option('choices')}."
    )
