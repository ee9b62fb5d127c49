"""Render a chat template once, and learn which message it was writing at each byte.

Each loop in the template's syntax tree is made to write a mark when it takes up a message. The marks are
then cut out of the text.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from jinja2.visitor import NodeTransformer
from transformers.utils.chat_template_utils import _compile_jinja_template

from ppl.errors import BadRowError, PplError, first_line
from ppl.inputs.chats import Message
from ppl.inputs.documents import Span, utf8

# Some templates write today's date, which would change the text overnight. Llama 3's fall back on this one.
_TODAY = datetime(2024, 7, 26)
# It stands on both sides of a mark. It is random, so that no message holds it.
_FENCE = f"\0{secrets.token_hex(8)}\0"
_OPEN, _CLOSE = b"(", b")"
# What these write is a value, which the template may trim, test or write elsewhere.
_CAPTURING = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)


@dataclass(frozen=True, slots=True)
class Rendering:
    """A chat as its template writes it."""

    text: bytes
    # For each message by its number, the bytes that were written while a loop was at it.
    written: dict[int, list[Span]]
    # The bytes inside `{% generation %}` marks, each with the number of its message, if a loop was at one.
    generated: list[tuple[int | None, Span]]


class _Numbered(dict[str, Any]):
    """A message that knows its place in the chat. Jinja's sandbox hides the attribute from templates."""

    __slots__ = ("_number",)
    _number: int


class TracedTemplate:
    """A chat template, run in transformers' own sandbox with its filters."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        environment = _compile_jinja_template("").environment.overlay()
        environment.filters = environment.filters | {"ppl_mark": _mark}
        environment.is_safe_attribute = _cache_verdicts(environment.is_safe_attribute)
        marker = _Marker()
        try:
            tree = environment.parse(source)
            self.reads_tools = any(name.name == "tools" for name in tree.find_all(nodes.Name))
            self._template = environment.from_string(marker.visit(tree).set_environment(environment))
        except TemplateSyntaxError as error:
            raise PplError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from None
        # Each rendering copies these, and Jinja's own ChainMap is slow to copy.
        self._template.globals = dict(self._template.globals)
        self.marks_generation = marker.marks_generation
        self._unmarked = environment.from_string(source) if marker.marks_a_value else None
        self._defaults = {"tools": None, "documents": None, "strftime_now": _TODAY.strftime, **special_tokens}

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], prompting: bool = False
    ) -> Rendering:
        """Render the messages. With `prompting`, the text ends with the generation prompt."""
        numbered = [_Numbered(message) for message in messages]
        for number, message in enumerate(numbered):
            message._number = number
        given = {**self._defaults, **variables, "messages": numbered, "add_generation_prompt": prompting}
        try:
            marked = self._template.render(given)
            unmarked = self._unmarked and self._unmarked.render(given)
        # A template is a program, and fails in all the ways that Python does.
        except Exception as error:
            raise BadRowError(f"the chat template refuses these messages: {first_line(error)}") from error
        rendering = _read_marks(utf8(marked))
        if unmarked is not None and utf8(unmarked) != rendering.text:
            raise BadRowError("the chat template edits the text of its own {% generation %} marks.")
        if (last := len(messages) - 1) not in rendering.written:
            # Some templates keep the last message out of the loop, and write it afterwards.
            start = max((spans[-1][1] for spans in rendering.written.values()), default=0)
            rendering.written[last] = [(start, len(rendering.text))]
        return rendering


def _cache_verdicts(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """Cache the sandbox's verdicts by type and attribute name. Asking anew takes a third of a rendering."""
    verdicts: dict[tuple[type, str], bool] = {}

    def remembering(subject: Any, name: str, value: Any) -> bool:
        if (key := (type(subject), name)) not in verdicts:
            verdicts[key] = is_safe(subject, name, value)
        return verdicts[key]

    return remembering


def _mark(subject: Any, depth: int, at: Any = None) -> str:
    if type(at) is int and isinstance(subject, list) and at < len(subject):
        subject = subject[at]
    if type(subject) is _Numbered:
        return f"{_FENCE}{depth} {subject._number}{_FENCE}"
    # A message that the template has built anew has no number, but it does end the one before it.
    return f"{_FENCE}{depth}{_FENCE}" if isinstance(subject, dict) and "role" in subject else ""


def _read_marks(marked: bytes) -> Rendering:
    """Cut the marks out. Each is a loop's depth and its message, a depth alone at a loop's end, or a bracket."""
    pieces = marked.split(_FENCE.encode())
    texts = pieces[::2]
    written: dict[int, list[Span]] = {}
    generated: list[tuple[int | None, Span]] = []
    loops: list[tuple[int, int]] = []
    at, opened = len(texts[0]), 0
    for mark, text in zip(pieces[1::2], texts[1:], strict=False):
        if mark == _OPEN:
            opened = at
        elif mark == _CLOSE:
            generated.append((loops[-1][1] if loops else None, (opened, at)))
        else:
            depth, _, number = mark.partition(b" ")
            while loops and loops[-1][0] >= int(depth):
                loops.pop()
            # An inner loop may write later messages, such as a call's results. Earlier ones it only consults.
            if number and (not loops or int(number) > loops[-1][1]):
                loops.append((int(depth), int(number)))
        if text and loops:
            add_span(written.setdefault(loops[-1][1], []), at, at + len(text))
        at += len(text)
    return Rendering(b"".join(texts), written, generated)


def add_span(spans: list[Span], start: int, stop: int) -> None:
    """Appends a span, or lengthens the last one if they touch."""
    if spans and spans[-1][1] == start:
        start = spans.pop()[0]
    spans.append((start, stop))


class _Marker(NodeTransformer):
    """Adds the marks to a template's syntax tree."""

    def __init__(self) -> None:
        self.marks_generation = self.marks_a_value = False
        self._depth = self._captures = 0

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self._captures += isinstance(node, _CAPTURING)
        super().generic_visit(node)
        self._captures -= isinstance(node, _CAPTURING)
        return node

    def visit_CallBlock(self, node: nodes.CallBlock) -> nodes.Node:
        if not isinstance(node.call.node, nodes.ExtensionAttribute):
            return self.generic_visit(node)
        # This is `{% generation %}`, the only extension that writes such a call.
        self.marks_generation = True
        self.marks_a_value |= self._captures > 0
        body = [_fixed_mark(_OPEN.decode()), *node.body, _fixed_mark(_CLOSE.decode())]
        return self.generic_visit(nodes.With([], [], body))

    def visit_For(self, node: nodes.For) -> nodes.Node | list[nodes.Node]:
        writes = node.find(nodes.Output) is not None
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        if self._captures or not writes or not isinstance(node.target, nodes.Name):
            return node
        # The loop is either over the messages, or over their numbers, as in `messages[i]`.
        subject = variable = nodes.Name(node.target.name, "load")
        arguments: list[nodes.Expr] = [nodes.Const(self._depth)]
        for item in node.find_all(nodes.Getitem):
            if item.arg == variable and isinstance(item.node, nodes.Name) and _is_range(node.iter):
                subject, arguments = nodes.Name(item.node.name, "load"), [*arguments, variable]
                break
        node.body.insert(0, nodes.Output([nodes.Filter(subject, "ppl_mark", arguments, [], None, None)]))
        return [node, _fixed_mark(str(self._depth))]


def _is_range(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and node.node == nodes.Name("range", "load")


def _fixed_mark(mark: str) -> nodes.Output:
    return nodes.Output([nodes.TemplateData(_FENCE + mark + _FENCE)])
