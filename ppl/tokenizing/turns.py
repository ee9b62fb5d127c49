"""A chat template's markup around its turns, and so the bytes that the model itself would generate.

A turn begins after the cue to speak and ends with its closing markup. Both are learned once for a template,
from small trial chats whose every word is known. The trials then test what was learned.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from ppl.errors import BadRowError
from ppl.inputs.chats import Message
from ppl.inputs.documents import Span, shared_length
from ppl.tokenizing.tracing import Rendering

# It takes messages, whether to end with the cue, and variables for the template.
Render = Callable[..., Rendering]
_WORD = re.compile(rb"ppl[A-Z]+")
# Markup is compared piece by piece, so that "<think>" and "<tool_call>" have no start in common.
_PIECE = re.compile(rb"<[^<>\n]*>|\[[^\[\]\n]*\]|[\w\x80-\xff]+|.", re.DOTALL)
# A cue often differs with these. A chat may have been written under any of them.
_MODES = [{}, *({"enable_thinking": on, "thinking": on} for on in (False, True))]


def _says(role: str, content: str, **fields: object) -> Message:
    return {"role": role, "content": content, **fields}


def _calls(name: str) -> Message:
    function = {"name": name, "arguments": {"a": "b"}}
    return _says("assistant", "", tool_calls=[{"id": "123456789", "type": "function", "function": function}])


QUESTION, ANSWER, CALL = _says("user", "pplQUESTION"), _says("assistant", "pplANSWER"), _calls("pplCALL")
_REASONED = ANSWER | {"reasoning_content": "pplTHOUGHT", "thinking": "pplTHOUGHT"}
_SEQUEL = [_says("user", "pplMORE"), _says("assistant", "pplLAST")]
_SYSTEM = _says("system", "pplSYSTEM")
# What may stand before a turn, by the role that speaks last.
_CONTEXTS: dict[str, list[Message]] = {
    "user": [QUESTION],
    "tool": [QUESTION, _calls("pplTOOL"), _says("tool", "pplRESULT", tool_call_id="123456789")],
    "assistant": [QUESTION, _says("assistant", "pplEARLIER")],
    "system": [_SYSTEM],
    "": [],
}
_LIKE = {"ipython": "tool", "developer": "system"}
_TURNS = [[ANSWER, *_SEQUEL], [ANSWER], [CALL], [_REASONED]]


@dataclass(frozen=True)
class _Ending:
    """Where a turn's end differs from the end of the text that is written for its message."""

    # Closing markup that is written only with the next message.
    late: bytes = b""
    # What is written with this message, but leads to the next one.
    early: bytes = b""


class TurnFinder:
    """Finds the assistant's turns in the chats of one template."""

    def __init__(self, render: Render, eos: bytes) -> None:
        self._render, self._eos = render, eos
        self._cue_under = lru_cache(maxsize=256)(self._prompt_under)
        self._whole_cues = self._cues(_CONTEXTS["user"])
        self._starts = {"user": self._starts_after(_CONTEXTS["user"], [])}
        for role in _CONTEXTS.keys() - {"user"}:
            self._starts[role] = self._starts_after(_CONTEXTS[role], self._starts["user"])
        self._patterns = {role: _any_of(starts) for role, starts in self._starts.items()}
        self._ending, self._call_closing = self._learn_ending(), self._learn_call_closing()
        self._failed = {role for role, context in _CONTEXTS.items() if not self._passes(context)}

    def spans(self, messages: Sequence[Message], rendering: Rendering, turns: list[int]) -> list[list[Span]]:
        """The spans of each of these turns. A turn has several if a tool's result is written inside it."""
        roles = (_role_before(messages, turn) for turn in turns)
        results = (message["role"] for message in messages if message["role"] == "tool")
        if not self._failed or self._failed.isdisjoint({"user", *roles, *results}):
            return [self._traced(messages, rendering, turn) for turn in turns]
        return [[self._by_beginnings(messages, rendering.text, turn)] for turn in turns]

    def _traced(self, messages: Sequence[Message], rendering: Rendering, turn: int) -> list[Span]:
        text, spans = rendering.text, _written(rendering, turn)
        if not spans:
            return []
        cue = self._patterns[_role_before(messages, turn)].search(text, *spans[0])
        if cue is None:
            raise _unclear(turn)
        start = cue.end()
        if messages[0]["role"] == "system" and cue[0]:
            _, found, more = self._cue_under(messages[0]["content"]).rpartition(cue[0])
            start += len(more) if found and text.startswith(more, start) else 0
        spans[0] = start, spans[0][1]
        if "tool_calls" in messages[turn] and text.startswith(self._call_closing, spans[0][1]):
            spans[0] = start, spans[0][1] + len(self._call_closing)
        start, stop = spans[-1]
        is_last = turn == len(messages) - 1
        if is_last and text[stop:].strip() in (b"", self._eos):
            stop = len(text)
        elif self._ending.late and text.startswith(self._ending.late, stop):
            stop += len(self._ending.late)
        for foreign in (self._ending.early, *(self._whole_cues if is_last else ())):
            if text.endswith(foreign, start, stop):
                stop -= len(foreign)
        spans[-1] = start, stop
        return spans

    def _by_beginnings(self, messages: Sequence[Message], text: bytes, turn: int) -> Span:
        """The spans from ever longer renderings, if the loops tell nothing. The chat must grow only at its end."""
        try:
            through = self._render(messages[: turn + 1]).text
            before = self._render(messages[:turn] or [ANSWER], turn > 0).text.partition(b"pplANSWER")[0]
        except BadRowError:
            raise _unclear(turn) from None
        if not (through.startswith(before) and text.startswith(through)):
            raise _unclear(turn)
        return len(before), len(through)

    def _prompt_under(self, system: str) -> bytes:
        """What follows a question, if this system prompt changes that, as SmolLM3's "/no_think" does."""
        with suppress(BadRowError):
            tail = self._render([_says("system", system), QUESTION], True).text.rpartition(b"pplQUESTION")[2]
            return b"" if tail.endswith(tuple(self._whole_cues[:1])) else tail
        return b""

    def _trials(self, context: list[Message]) -> Iterator[tuple[list[Message], Rendering]]:
        """The context with each kind of turn after it, except those that the template refuses."""
        for turn in _TURNS:
            with suppress(BadRowError):
                yield context + turn, self._render(context + turn)

    def _cues(self, context: list[Message]) -> list[bytes]:
        """What a prompt has beyond the text of its messages: in the default mode, and then in the others."""
        cues = []
        for mode in _MODES if context else ():
            with suppress(BadRowError):
                whole = self._render([*context, ANSWER], **mode)
                prompt = self._render(context, True, **mode).text
                word = context[-1]["content"].encode()
                for start, _ in _written(whole, len(context))[:1]:
                    if word in prompt and word in whole.text[:start]:
                        closing, tail = (text.rpartition(word)[2] for text in (whole.text[:start], prompt))
                        cues.append(tail[len(_shared_start(closing, tail)) :])
        return cues[:1] + sorted(cues[1:], key=len, reverse=True)

    def _starts_after(self, context: list[Message], after_user: list[bytes]) -> list[bytes]:
        """The texts after which a turn may begin, best first."""
        cues = self._cues(context)
        openings = [
            (trial[len(context)] is _REASONED, sides[0])
            for trial, rendering in self._trials(context)
            if (sides := _around_words(rendering, len(context), trial))
        ]
        headers = [header for header in after_user if header.strip()]
        openings = [each for each in openings if not any(header in each[1] for header in headers)]
        cue = cues[0] if cues else b""
        if cue.strip() or headers:
            # A finished turn may hold only part of the cue, such as its header without an empty thought.
            parts = [(is_reasoned, _part_of_cue(opening, cue)) for is_reasoned, opening in openings]
            stems = [part for _, part in sorted(parts, key=lambda each: (each[0], -len(each[1])))]
            if context == [QUESTION]:
                with suppress(BadRowError):
                    empty = self._render([QUESTION, _says("assistant", "")])
                    stems += [_part_of_cue(empty.text[slice(*span)], cue) for span in _written(empty, 1)[:1]]
                # What a user's turn begins with too is no header of the assistant's.
                stems = [stem for stem in stems if not self._user_opening(2).startswith(stem.strip())]
        else:
            # With no cue, the header is whatever all kinds of turn begin with.
            header = _shared_start(*(opening for _, opening in openings)) if openings else b""
            stems = [header if header.strip() else b""]
        return [start for start in (*cues, *after_user) if start.strip()] + stems

    def _user_opening(self, number: int) -> bytes:
        return self._sides([QUESTION, ANSWER, *_SEQUEL], number)[0]

    def _sides(self, messages: list[Message], number: int) -> tuple[bytes, bytes]:
        with suppress(BadRowError):
            return _around_words(self._render(messages), number, messages) or (b"", b"")
        return b"", b""

    def _learn_ending(self) -> _Ending:
        chat = [QUESTION, ANSWER, *_SEQUEL]
        followed, last = self._sides(chat, 1)[1], self._sides(chat, 3)[1]
        opening = self._user_opening(2)
        with suppress(BadRowError):
            before_question = self._render(chat).text.partition(b"pplQUESTION")[0]
            # The user's header is what stands before the first question as well as before the second.
            if not followed.strip():
                return _Ending(late=opening.removesuffix(_shared_end(opening, before_question)))
            if not opening.strip() and (header := _shared_end(followed, before_question)) != followed:
                return _Ending(early=header if header.strip() else b"")
        return _Ending(early=followed[len(last) :] if last.strip() and followed.startswith(last) else b"")

    def _learn_call_closing(self) -> bytes:
        """The token that ends a call by opening its result, as in Gemma 4. A call without a result shows it."""
        with suppress(BadRowError):
            alone, answered = self._render(_CONTEXTS["tool"][:2]), self._render(_CONTEXTS["tool"])
            for (_, stop), (_, sooner) in zip(_written(alone, 1), _written(answered, 1), strict=False):
                if answered.text.startswith(alone.text[:stop]):
                    return alone.text[sooner:stop]
        return b""

    def _passes(self, context: list[Message]) -> bool:
        """Whether the spans in each trial hold all of their own message's words, and no others."""
        for trial, rendering in self._trials(context):
            for turn in (turn for turn, message in enumerate(trial) if message["role"] == "assistant"):
                try:
                    spans = self._traced(trial, rendering, turn)
                except BadRowError:
                    return False
                found = {word for span in spans for word in _WORD.findall(rendering.text, *span)}
                if found != _words(trial[turn]) & set(_WORD.findall(rendering.text)):
                    return False
        return True


def _unclear(turn: int) -> BadRowError:
    return BadRowError(
        f"the chat template leaves no way to tell where message {turn} is written. "
        "Put {% generation %} and {% endgeneration %} around the assistant's text in a copy of it."
    )


def _role_before(messages: Sequence[Message], turn: int) -> str:
    role = messages[turn - 1]["role"] if turn else ""
    return _LIKE.get(role, role if role in _CONTEXTS else "user")


def _written(rendering: Rendering, number: int) -> list[Span]:
    spans = rendering.written.get(number, [])
    # A loop that only looks through the messages may write stray white space.
    return [span for span in spans if len(spans) == 1 or not rendering.text[slice(*span)].isspace()]


def _words(message: Message) -> set[bytes]:
    return set(_WORD.findall(repr(message).encode()))


def _around_words(rendering: Rendering, number: int, messages: list[Message]) -> tuple[bytes, bytes] | None:
    """The markup that is written for a trial message, before its words and after them."""
    text = b"".join(rendering.text[start:stop] for start, stop in _written(rendering, number))
    own = [word for word in _WORD.finditer(text) if word[0] in _words(messages[number])]
    return (text[: own[0].start()], text[own[-1].end() :]) if own else None


def _part_of_cue(opening: bytes, cue: bytes) -> bytes:
    """The start of a turn, as far as its pieces come in the cue in the same order."""
    left, length = _PIECE.findall(cue), 0
    for piece in _PIECE.finditer(opening):
        if piece[0] in (left[:1] if piece[0].isspace() else left):
            left, length = left[left.index(piece[0]) + 1 :], piece.end()
        elif length or not piece[0].isspace():
            break
    return opening[:length]


def _shared_start(first: bytes, *others: bytes) -> bytes:
    pieces = _PIECE.findall(first)
    return b"".join(pieces[: min((shared_length(pieces, _PIECE.findall(o)) for o in others), default=None)])


def _shared_end(first: bytes, second: bytes) -> bytes:
    pieces, others = _PIECE.findall(first), _PIECE.findall(second)
    return b"".join(pieces[len(pieces) - shared_length(pieces[::-1], others[::-1]) :])


def _any_of(texts: list[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(map(re.escape, texts)) if texts else b"(?!)")


def markup_pattern(render: Callable[[list[Message]], bytes], bos: bytes) -> re.Pattern[bytes]:
    """A pattern for the texts that a template wrote, as against those that only mention its special tokens.

    Such a text begins as the template begins a turn, and goes on to end a user's message as the template does.
    """

    def after(word: bytes, text: bytes) -> bytes:
        return text.partition(word)[2].partition(b"ppl")[0]

    exchange = render([QUESTION, ANSWER])
    cue, closing = after(b"pplQUESTION", exchange), after(b"pplANSWER", exchange)
    openings = [exchange.partition(b"pplQUESTION")[0]]
    with suppress(BadRowError):
        openings.append(render([_SYSTEM, QUESTION, ANSWER]).partition(b"pplSYSTEM")[0])
    with suppress(BadRowError):
        # A later turn shows the user's header without the system prompt that the template may put first.
        between = after(b"pplANSWER", render([QUESTION, ANSWER, *_SEQUEL]))
        if (later := between[shared_length(between, closing) :]).strip().removeprefix(bos):
            openings.append(later)
    # The rest of the cue may depend on whether the model is to think.
    ending = b"".join(_PIECE.findall(cue.strip())[:1])
    forms = []
    for opening in openings:
        if header := _header(opening.strip(b" ").removeprefix(bos)):
            forms.append(rb"\s*(?:%b)?\s*%b.*?%b" % tuple(map(re.escape, (bos, header, ending))))
        elif ending:
            # With no header, only the whole cue to answer shows the template's hand.
            first = re.escape(bos) if opening.startswith(bos) else b""
            forms.append(first + b".*?" + re.escape(cue.strip()))
    return re.compile(b"|".join(forms) or b"(?!)", re.DOTALL)


def _header(opening: bytes) -> bytes:
    """An opening's first line, up to any prose after a tag, since a date or a system prompt may vary."""
    line = b"".join(opening.lstrip().splitlines(keepends=True)[:1]).rstrip(b" ")
    return re.sub(rb"(?<=>)\w+ .*", b"", line, flags=re.DOTALL)
