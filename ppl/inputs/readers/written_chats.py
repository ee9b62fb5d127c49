"""Refuses a column of chats that were saved as strings, whose JSON would otherwise be scored as prose."""

from collections.abc import Iterator

from ppl.errors import BadRowError, PplError, option, warn
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.values import WRITTEN_MESSAGES
from ppl.inputs.rows import Row


def with_chats_refused(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """The first row with a text decides. Further down, such a string is one of a corpus's texts."""
    if options.chat or not options.strict:
        yield from rows
        return
    is_undecided = options.field != "text"
    for row in rows:
        content = row.content
        texts = (content.get("prompt"), content.get("completion")) if type(content) is dict else (content,)
        if any(type(text) is str and WRITTEN_MESSAGES.match(text) for text in texts):
            if is_undecided:
                raise PplError(
                    f"{row.where}: this row holds a chat's messages as a string. Score them with "
                    f"{option('chat', True)}, and {option('field')} if need be. To score the string as it is, "
                    f'name its field "text" and use {option("field", "text")}.'
                )
            message = f"{row.place.file}: texts that spell out a chat's messages are scored as plain text."
            warn(message)
        is_undecided = is_undecided and (isinstance(content, BadRowError) or not any(texts))
        yield row
