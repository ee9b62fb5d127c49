"""Matches the fields of a file, a data set or a Python object to a shape, which gives their layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from ppl.errors import BadRowError, PplError, option
from ppl.inputs import fields, item_fields, shapes
from ppl.inputs.answers import answer_alone, is_like_an_answer
from ppl.inputs.chats import BESIDE_CHAT
from ppl.inputs.documents import BESIDE_IDS, Place, is_sequence
from ppl.inputs.fields import find_field, fold_name, quote_name
from ppl.inputs.item_fields import NOT_AN_ITEM
from ppl.inputs.layout import ItemLayout, Layout, WordLayout
from ppl.inputs.readers.options import ReadOptions, Template, split_template
from ppl.inputs.rows import Row
from ppl.inputs.shapes import Mode, Shape

# A file whose only field has one of these names lacks its text column, or needs `chat`.
_NEVER_TEXT = ("id", "messages")


def find_layout(columns: Iterable[str], options: ReadOptions) -> Layout:
    """Match the fields of a file or a data set to a shape, in any letter case."""
    columns = list(columns)
    # pandas saves its index under no name in CSV, and under this one in Parquet.
    names = [name for name in columns if name.strip() and not name.startswith("__index_level_")]
    id = fields.require_field(options.id_field, names, "id_field")
    keyword = "prompt_field" if options.prompt is None else "prompt"
    prompt = tuple((text, fields.require_field(name, names, keyword)) for text, name in options.prompt_parts)
    groups = tuple(find_field(name, names) for name in options.group_by)
    # A prompt may quote an item's choices, but not its own completion.
    free = [name for name in names if options.choices or all(name != used for _, used in prompt)]
    shape = _find_shape(shapes.list_shapes(options), names, free)
    guessed = shape is None
    if shape is None:
        if options.choices == ("choices",):
            return ItemLayout(Shape("item", (), Mode.CHOICES), (), options, others=tuple(names))
        free = [name for name in free if name != id]
        shape = _guess_shape(free, names, options)
    layout = replace(
        _assign_fields(shape, free, find_field, options, prompt), id=id, groups=groups, guessed=guessed
    )
    if shape.kind == "item":
        return _assign_item_fields(layout, names)
    if shape.kind == "words":
        own = [name for at, name in enumerate(columns) if name.strip() or not at]
        if twice := next((name for at, name in enumerate(own) if name in own[:at]), None):
            raise BadRowError(f"two columns are named {quote_name(twice)}. Rename one.")
        join_by = fields.require_field(options.join_by, names, "join_by") or ""
        return WordLayout(**vars(replace(layout, others=tuple(own))), join_by=join_by)
    if shape.kind == "completion" and not layout.prompt:
        return replace(layout, shape=replace(shape, kind="chat"))
    return layout


def _find_shape(candidates: Iterable[Shape], names: Sequence[str], free: Sequence[str]) -> Shape | None:
    """The first shape that these fields fit, with its scored fields among the `free` ones."""
    fitting = (shape for shape in candidates if shape.fits(partial(find_field, names=names)))
    return next((shape for shape in fitting if all(find_field(name, free) for name in shape.scored)), None)


def _guess_shape(free: list[str], names: list[str], options: ReadOptions) -> Shape:
    """Take the only field of rows that fit no shape, or else refuse them."""
    for name in options.choices:
        fields.require_field(name, names, "choices")
    if options.field is None and len(free) == 1 and fold_name(free[0]) not in _NEVER_TEXT:
        return shapes.list_shapes(replace(options, field=free[0]))[-1]
    known, hint = set(map(fold_name, names)), ""
    chats = (shape for shape in shapes.SHAPES if shape.kind == "chat" or shape.is_alpaca)
    if not options.chat and shapes.have_a_shape(names, chats):
        hint = f", or use {option('chat', True)}"
    elif "prompt" in known:
        hint = f", and give it its prompt with {option('prompt_field', 'prompt')}"
    elif "word" in known and not options.join_by:
        hint = (
            f". To read a word in each row as running text, `words` takes {option('join_by')}. "
            f"Isolated words go in a text file, with {option('lines', True)}"
        )
    raise fields.no_field_error(shapes.list_scored_fields(options)[0], names, "field", hint)


def _assign_fields(
    shape: Shape,
    names: Sequence[str],
    find: Callable[[str, Sequence[str]], str | None],
    options: ReadOptions | None = None,
    prompt: Template = (),
) -> Layout:
    """Give each role of a shape its field. `prompt` is the one that flags name."""
    scored = tuple(find(name, names) or name for name in shape.scored)
    others = [name for name in names if name not in scored]
    if shape.prompt:
        prompt = tuple((text, name and find(name, names)) for text, name in split_template(shape.prompt))
    elif shape.prompt is None and shape.kind == "completion" and (name := find("prompt", others)):
        prompt = (("", name),)
    if shape.is_alpaca and not (options and options.prompt) and (name := find("input", others)):
        prompt = (*prompt, ("\n", name))
    beside = {"text": (), "words": (), "ids": BESIDE_IDS}.get(shape.kind, BESIDE_CHAT)
    extras = tuple(filter(None, (find(name, others) for name in beside)))
    history = find("history", others) if shape.is_alpaca else None
    is_checked = beside is BESIDE_CHAT and (options is None or options.strict)
    media = tuple(f"<{it}>" for it in ("image", "video", "audio") if is_checked and f"{it}s" in others)
    return Layout(shape, scored, options, prompt, extras, history, media)


def _assign_item_fields(layout: Layout, names: Sequence[str]) -> ItemLayout:
    """Find the prompt and the answer that neither a flag nor the shape has named."""
    shape, options = layout.shape, layout.options
    given = options.answer_field if options else None
    given = given and fields.require_field(given, names, "answer_field")
    taken = {*layout.scored, *layout.extras, layout.id, given}
    free = [name for name in names if name not in taken and all(name != used for _, used in layout.prompt)]
    found = item_fields.find_prompt(free) if shape.prompt is None else layout.prompt
    prompt, doubtful = ((), tuple(found)) if isinstance(found, list) else (found, ())
    free = [name for name in free if all(name != used for _, used in prompt)]
    answer = item_fields.find_answer(shape, layout.scored, free, given, is_in_file=options is not None)
    # A data set is read twice, the second time with these columns alone.
    others = [*filter(None, (find_field(name, names) for name in shape.needs))]
    others += [name for name in free if name != answer.field and is_like_an_answer(name)]
    if shape.fixed_choices:
        others = list(names)
    elif answer.is_open or (shape.prompt is None and not item_fields.has_question(prompt)):
        # A template may quote the answer, and the user has not said that it is none.
        quoted = [name for _, name in layout.prompt if name and name in names and name not in taken]
        others += [name for name in (*free, *quoted) if name not in (*layout.groups, answer.field)]
    elif shape.prompt is None:
        others += filter(item_fields.is_like_a_passage, free)
    return ItemLayout(
        **vars(replace(layout, prompt=prompt, others=tuple(others))),
        answer=answer,
        doubtful=doubtful,
        may_skip_prompt=shape.prompt != "" and not find_field("prompt", names),
    )


def standardize_row(row: Row, mode: Mode) -> Row:
    """Give a row its kind and its standard form. A reader has done so, and a bare text needs neither."""
    content = row.content
    if row.kind or isinstance(content, str):
        return row
    if isinstance(content, Mapping):
        row = _find_python_layout(tuple(content), mode).read_row(content.get, row.place)
        if isinstance(row.content, BadRowError):
            raise row.content
        return answer_alone(row) if row.kind == "item" else row
    if mode is Mode.PYTHON_ITEM or not is_sequence(content):
        return row
    # A bare sequence is a chat's messages, or token ids.
    first = next(iter(content), None)
    if isinstance(first, str):
        raise BadRowError(
            "a list of strings is not a document. Give a string, token ids, "
            'or {"prompt": ..., "completion": ...}.'
        )
    if isinstance(first, Mapping):
        return replace(row, kind="chat", content={"messages": content})
    return replace(row, kind="ids", content={"input_ids": content})


def is_one_item(items: Any) -> bool:
    """Tell whether a Python object is one item, rather than a collection of them."""
    names = [name for name in items if isinstance(name, str)] if isinstance(items, Mapping) else []
    return shapes.have_a_shape(names, (shape for shape in shapes.SHAPES if Mode.PYTHON_ITEM in shape.modes))


@lru_cache(maxsize=64)
def _find_python_layout(keys: tuple[Any, ...], mode: Mode) -> Layout:
    names = [key for key in keys if isinstance(key, str)]
    candidates = [shape for shape in shapes.SHAPES if mode in shape.modes]
    if mode is Mode.PYTHON_ITEM:
        if shape := _find_shape(candidates, names, names):
            return _assign_item_fields(_assign_fields(shape, names, find_field), names)
        raise BadRowError(NOT_AN_ITEM)
    fitting = [shape for shape in candidates if shape.fits(names.__contains__)]
    rivals = [
        it
        for it in fitting
        if it.kind == "chat" or it.is_alpaca or (it.kind == "completion" and "prompt" in names)
    ]
    if rivals and fitting[0].kind == "text":
        raise BadRowError(
            f'either "text" or "{rivals[0].scored[0]}" could be the one to score. To score the text, pass it alone. '
            'Otherwise, remove "text".'
        )
    if shape := next(iter(fitting), None):
        return _assign_fields(shape, names, lambda name, among: name if name in among else None)
    raise BadRowError(
        'a mapping needs "text", "input_ids", "messages", "conversations", or "prompt" with "completion" or '
        f'"chosen"; this one has {", ".join(map(repr, keys)) or "no key"}.'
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
            if layout is not first and fold_name(_name_scored(layout)) != fold_name(_name_scored(first)):
                row = _refuse_other_field(first, layout, place)
        yield row


def _find_object_layout(options: ReadOptions, names: tuple[str, ...] | None) -> Layout:
    if names is not None:
        return find_layout(names, options)
    prompts = (name for _, name in options.prompt_parts)
    if name := next(
        filter(None, (options.field, *options.choices, *prompts, options.id_field, options.join_by)), None
    ):
        raise BadRowError(f"this row is not an object, so it has no field {quote_name(name)}.")
    # A bare string or list is the document itself.
    return Layout(
        Shape("chat" if options.chat else "text", ("",), Mode.NO_FLAGS), ("",), options, guessed=True
    )


def _name_scored(layout: Layout) -> str:
    return layout.scored[0] if layout.scored else ""


def _refuse_other_field(first: Layout, layout: Layout, place: Place) -> Row:
    here, before = (quote_name(name) if name else "no field" for name in map(_name_scored, (layout, first)))
    cause = f"this row has its document in {here}, and the rows before it in {before}."
    if first.guessed and not layout.guessed:
        # The earlier rows are the wrong ones, so skipping this one and all like it would keep the wrong text.
        raise PplError(f"{place}: {cause} Choose one with {option('field')}.")
    return Row(BadRowError(f"{cause} Give every row the same field."), place)
