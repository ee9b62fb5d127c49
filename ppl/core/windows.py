"""Each protocol's windows, as a pure function of a document's token count.

`count` never includes the prefix token. `bos` is "never", "document" or "window".
"""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Window:
    """The model reads the prefix, if any, then tokens [start, stop - 1); [first_target, stop) are scored."""

    start: int
    first_target: int
    stop: int
    prefixed: bool


def _place(start: int, first_target: int, stop: int, bos: str) -> Window:
    """A window from positions in the sequence that begins with the prefix, if there is one."""
    if bos == "never":
        return Window(start, first_target, stop, False)
    if bos == "window" or start == 0:
        # The prefix stands in the place of the window's first token.
        return Window(start, first_target - 1, stop - 1, True)
    return Window(start - 1, first_target - 1, stop - 1, False)


def sequence_length(count: int, bos: str) -> int:
    return count + (bos != "never")


def sliding(count: int, window: int, stride: int, bos: str) -> Iterator[Window]:
    """Windows at multiples of the stride, each scoring what no earlier one reached."""
    length = sequence_length(count, bos)
    reached = 0
    # A prefix in every window leaves room for one token less.
    for start in range(0, length, min(stride, window - 1) if bos == "window" else stride):
        first_target, reached = max(reached, start + 1), min(start + window, length)
        if first_target < reached:
            yield _place(start, first_target, reached, bos)
        if reached == length:
            return


def gptq(count: int, window: int, stride: int, bos: str) -> Iterator[Window]:
    """Disjoint full chunks, each scored from its second token."""
    for start in range(0, sequence_length(count, bos) - window + 1, stride):
        yield _place(start, start + 1, start + window, bos)


def llama_cpp(count: int, window: int, stride: int, bos: str) -> Iterator[Window]:
    """Disjoint full chunks, each scored on its second half."""
    for start in range(0, sequence_length(count, bos) - window + 1, stride):
        yield _place(start, start + window // 2 + 1, start + window, bos)


def lm_eval(count: int, window: int, stride: int, bos: str) -> Iterator[Window]:
    """`window` inputs predict the next `window` tokens; the last window is filled from the left."""
    length = sequence_length(count, bos)
    for first_target in range(1, length, stride):
        stop = min(first_target + stride, length)
        yield _place(max(0, stop - window - 1), first_target, stop, bos)


def trainer(count: int, window: int, stride: int, bos: str) -> Iterator[Window]:
    """`window` inputs predict the next `window` tokens; what does not fill a window is dropped."""
    for start in range(0, sequence_length(count, bos) - window, stride):
        yield _place(start, start + 1, start + window + 1, bos)


def completion(
    count: int, prompt: int, window: int, stride: int, bos: str, reserved: int = 1
) -> Iterator[Window]:
    """Score every token after the first `prompt`: in one window if they fit, else sliding.

    No window scores its first `reserved` tokens, which a prefix may overwrite.
    """
    length = sequence_length(count, bos)
    first_target = sequence_length(prompt, bos)
    stride = min(stride, window - reserved)
    fits = length - first_target <= window - reserved
    start = max(0, length - window if fits else first_target - (window - stride))
    while first_target < length:
        stop = min(start + window, length)
        yield _place(start, first_target, stop, bos)
        start, first_target = start + stride, stop
