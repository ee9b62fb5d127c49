"""Tell a text that a chat template wrote from one that only mentions its special tokens."""

import re
from collections.abc import Callable
from contextlib import suppress

from ppl.errors import BadRowError
from ppl.inputs.chats import Message
from ppl.inputs.documents import shared_length
from ppl.tokenizing.turns import ANSWER, QUESTION, SEQUEL, SYSTEM


def markup_pattern(render: Callable[[list[Message]], bytes], bos: bytes) -> re.Pattern[bytes]:
    """Matches a text that begins as the template begins a turn, and goes on to end a user's message as it does."""

    def after(word: bytes, text: bytes) -> bytes:
        return text.partition(word)[2].partition(b"ppl")[0]

    exchange = render([QUESTION, ANSWER])
    cue, closing = after(b"pplQUESTION", exchange), after(b"pplANSWER", exchange)
    openings = [exchange.partition(b"pplQUESTION")[0]]
    with suppress(BadRowError):
        openings.append(render([SYSTEM, QUESTION, ANSWER]).partition(b"pplSYSTEM")[0])
    with suppress(BadRowError):
        # A later turn shows the user's header without the system prompt that the template may put first.
        between = after(b"pplANSWER", render([QUESTION, ANSWER, *SEQUEL]))
        openings.append(between[shared_length(between, closing) :] or openings[0])
    start = rb"\s*(?:%b)?\s*" % re.escape(bos)
    forms = []
    for opening in openings:
        if header := _first_line(opening.strip(b" ").removeprefix(bos)):
            forms.append(start + re.escape(header) + b".*?" + re.escape(_first_line(cue).strip()))
        elif cue.strip():
            # With no header, only the whole cue to answer shows the template's hand.
            first = re.escape(bos) if opening.startswith(bos) else b""
            forms.append(first + b".*?" + re.escape(cue.strip()))
    return re.compile(b"|".join(forms) or b"(?!)", re.DOTALL)


def _first_line(text: bytes) -> bytes:
    """What follows it may be a date or a system prompt, which differ from text to text."""
    return b"".join(text.lstrip().splitlines(keepends=True)[:1]).rstrip(b" ")
