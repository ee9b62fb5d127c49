"""Tell a text that a chat template wrote from one that only mentions its special tokens."""

import re
from collections.abc import Callable
from contextlib import suppress

from ppl.errors import BadRowError
from ppl.inputs.chats import Message
from ppl.inputs.documents import shared_length
from ppl.tokenizing.turns import ANSWER, PIECE, QUESTION, SEQUEL, SYSTEM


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
        if (later := between[shared_length(between, closing) :]).strip().removeprefix(bos):
            openings.append(later)
    # The rest of the cue may depend on whether the model is to think.
    ending = b"".join(PIECE.findall(cue.strip())[:1])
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
    """Its first line, up to any prose after a tag. A date or a system prompt differs from text to text."""
    line = b"".join(opening.lstrip().splitlines(keepends=True)[:1]).rstrip(b" ")
    return re.sub(rb"(?<=>)\w+ .*", b"", line, flags=re.DOTALL)
