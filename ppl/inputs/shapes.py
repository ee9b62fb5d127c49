"""The table of row shapes, which says what a row with certain fields stands for. Files and Python share it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any, Literal

from ppl.errors import BadRowError, option
from ppl.inputs.chats import Chat, ChatReading, holds_messages, read_chat
from ppl.inputs.documents import Document, make_ids_documents, utf8
from ppl.inputs.fields import fold_name, list_columns
from ppl.inputs.readers.options import ReadOptions, split_template

# A "reply" is a completion whose prompt or whose own text is a list of messages. Only its values show that.
Kind = Literal["text", "ids", "chat", "completion", "reply", "item", "words"]


class Mode(Flag):
    """How rows are given: in a file with certain flags, or as Python objects."""

    NO_FLAGS = auto()
    CHAT = auto()
    CHAT_WITH_FIELD = auto()
    PROMPT_FIELD = auto()
    PROMPT_TEMPLATE = auto()
    CHOICES = auto()
    JOIN_BY = auto()
    PYTHON = auto()
    PYTHON_ITEM = auto()
    ANY_COMPLETION = CHAT | PROMPT_FIELD | PROMPT_TEMPLATE | PYTHON
    ANY_ITEM = CHOICES | PYTHON_ITEM


@dataclass(frozen=True)
class Shape:
    """A set of fields that belong together, and the role of each."""

    kind: Kind
    # The field to score. An item has one that lists its choices, or one for each choice.
    scored: tuple[str, ...]
    modes: Mode
    # A template, as `--prompt` takes it, and the field that says which choice is right or that holds the right one.
    # For both, "" says that there is none, and None that it is whichever field has a usual name for it.
    prompt: str | None = None
    answer: str | None = None
    # A row has all the fields of `needs` too, and not all of `unless`.
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    # What numbered answers count from, if the file leaves it open.
    answers_from: int | None = None
    # The choices of a task whose rows do not list them.
    fixed_choices: tuple[str, ...] = ()
    # Whether each field of `scored` holds a list of choices.
    has_lists: bool = False
    # What separates the wrong choices, if one field holds them all as a text.
    split_at: str | None = None
    # Whether the row is a chat in Alpaca's form: "input" ends the prompt, and "history" has the earlier turns.
    is_alpaca: bool = False
    # The first `ReadOptions.shapes_version` that has this shape.
    version: int = 1

    @property
    def names(self) -> list[str]:
        """The fields that a row of this shape has. One that lacks its answer is still of this shape."""
        in_prompt = [name for _, name in split_template(self.prompt) if name] if self.prompt else []
        return [*self.scored, *in_prompt, *self.needs]

    def fits(self, has_field: Callable[[str], object]) -> bool:
        return all(map(has_field, self.names)) and not (self.unless and all(map(has_field, self.unless)))


def _item(choices: str, prompt: str | None = None, answer: str | None = None, **more: Any) -> Shape:
    names = tuple(choices.split(",") if choices else ())
    if len(names) > 1 and len({name[:-1] for name in names}) == 1:
        # A row with "option3" has a choice that "option1,option2" would leave out.
        more["unless"] = (names[-1][:-1] + chr(ord(names[-1][-1]) + 1),)
    return Shape("item", names, Mode.ANY_ITEM, prompt, answer, **more)


def _after_turns(answer: str, modes: Mode) -> Iterator[Shape]:
    """One answer of LlamaFactory's preference pairs, whose prompt is a chat."""
    for turns in ("{messages}", "{conversations}"):
        yield Shape("completion", (answer,), modes, turns, unless=("prompt",), version=2)


def _alpaca(answer: str, modes: Mode, unless: str) -> Shape:
    more: dict[str, Any] = {"needs": ("instruction",), "unless": (unless,), "is_alpaca": True, "version": 2}
    return Shape("completion", (answer,), modes, "{instruction}", **more)


_REJECTED = Mode.CHAT_WITH_FIELD | Mode.PYTHON
# A row has the first shape of its mode that fits it.
SHAPES = [
    Shape("words", ("word",), Mode.JOIN_BY),
    Shape("words", ("text",), Mode.JOIN_BY),
    Shape("text", ("text",), Mode.NO_FLAGS),
    Shape("ids", ("input_ids",), Mode.NO_FLAGS | Mode.PYTHON),
    *_after_turns("chosen", Mode.CHAT | Mode.PYTHON),
    Shape("chat", ("messages",), Mode.CHAT | Mode.PYTHON),
    # Beside a prompt and a completion, "text" usually holds both of them joined.
    Shape("text", ("text",), Mode.PYTHON, unless=("prompt", "completion")),
    Shape("chat", ("conversations",), Mode.CHAT | Mode.PYTHON),
    Shape("completion", ("completion",), Mode.ANY_COMPLETION),
    _alpaca("output", Mode.ANY_COMPLETION, unless="chosen"),
    Shape("completion", ("text",), Mode.PROMPT_FIELD),
    Shape("completion", ("output",), Mode.PROMPT_TEMPLATE),
    Shape("completion", ("response",), Mode.PROMPT_TEMPLATE),
    _alpaca("chosen", Mode.ANY_COMPLETION, unless="prompt"),
    Shape("completion", ("chosen",), Mode.ANY_COMPLETION),
    Shape("completion", ("text",), Mode.PROMPT_TEMPLATE),
    *_after_turns("rejected", _REJECTED),
    _alpaca("rejected", _REJECTED | Mode.PROMPT_FIELD, unless="prompt"),
    Shape("completion", ("rejected",), _REJECTED),
    Shape("chat", ("chosen_messages",), Mode.CHAT | Mode.PYTHON, version=2),
    # The hub's ARC, CommonsenseQA, OpenBookQA, MMLU and AGIEval, and the authors' files of the first three.
    _item("choices"),
    _item("question.choices", "{question.stem}", "answerKey", needs=("answerKey",)),
    # HellaSwag, PIQA, SIQA, Winogrande and SciQ.
    _item("endings", "{ctx}", "label"),
    _item("sol1,sol2", "{goal}", "label", answers_from=0),
    _item("answerA,answerB,answerC", "{context} {question}", "label", answers_from=1),
    _item("option1,option2", "{sentence}", "answer"),
    _item("distractor1,distractor2,distractor3,correct_answer", "{question}", "correct_answer"),
    # The authors' AGIEval and MedQA, the hub's MedQA, MedMCQA, and the authors' MMLU.
    _item("options", "{passage}\n{question}", "label", needs=("passage", "label")),
    _item("options"),
    _item("ending0,ending1,ending2,ending3", "{sent1} {sent2}", "label"),
    _item("opa,opb,opc,opd", "{question}", "cop"),
    _item("A,B,C,D,E", answer="answer"),
    _item("A,B,C,D", answer="answer"),
    # TruthfulQA, and minimal pairs such as BLiMP's.
    _item("mc1_targets", "{question}"),
    _item("Best Answer,Best Incorrect Answer", "{Question}", "Best Answer"),
    _item("Best Answer,Incorrect Answers", "{Question}", "Best Answer", split_at=";"),
    _item("sentence_good,sentence_bad", answer="sentence_good"),
    _item("good,bad"),
    # RewardBench 2, LlamaFactory's pairs, and those of TRL and RewardBench.
    _item("chosen,rejected", answer="chosen", needs=("num_correct",), has_lists=True),
    _item("chosen,rejected", "{conversations}", "chosen", unless=("prompt",)),
    _item("chosen,rejected", "{messages}", "chosen", unless=("prompt",)),
    _item(
        "chosen,rejected",
        "{instruction}",
        "chosen",
        needs=("instruction",),
        unless=("prompt",),
        is_alpaca=True,
    ),
    _item("chosen,rejected", answer="chosen"),
    _item("chosen_messages,rejected_messages", "", "chosen_messages"),
    # BoolQ.
    _item("", "{passage}\n{question}", "answer", needs=("passage", "question"), fixed_choices=("no", "yes")),
]
SHAPES_VERSION = max(shape.version for shape in SHAPES)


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
    elif options.join_by:
        kind, mode = "words", Mode.JOIN_BY
    else:
        kind, mode = "text", Mode.NO_FLAGS
    shapes = [shape for shape in SHAPES if shape.modes & mode and shape.version <= options.shapes_version]
    named = options.choices if options.field is None else (options.field,)
    # "choices" is the default of `ppl choose`, so it rules out no shape.
    if named and options.choices != ("choices",):
        known = [shape for shape in shapes if set(map(fold_name, shape.scored)) == set(map(fold_name, named))]
        shapes = [*(replace(shape, scored=named) for shape in known), Shape(kind, named, mode)]
    if options.prompt is not None or options.prompt_field is not None:
        is_instruction = options.prompt is not None or fold_name(options.prompt_field or "") == "instruction"
        # A completion's shape that is known by its prompt no longer applies.
        shapes = [
            replace(shape, prompt="")
            for shape in shapes
            if (is_instruction if shape.is_alpaca else shape.kind == "item" or not shape.prompt)
        ]
    return shapes


def list_scored_fields(options: ReadOptions) -> list[str]:
    """List the names that the field to score may have in a file, best first."""
    return [name for shape in list_shapes(options) for name in shape.scored[:1]]


def have_a_shape(names: Iterable[str], shapes: Iterable[Shape]) -> bool:
    """Tell whether these could be the columns of one of the shapes."""
    folded = set(map(fold_name, names))
    return any(
        shape.fits(lambda name: folded.intersection(list_columns(fold_name(name)))) for shape in shapes
    )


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
        case "words":
            return [Document(index, "text", utf8(content["text"]), id=id, word_rows=content["rows"])]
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
