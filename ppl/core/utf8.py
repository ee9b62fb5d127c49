"""Cut UTF-8 between whole characters. A token can begin or end inside one."""

import numpy as np

_QUICK_BYTES = 256


def character_start(text: bytes, at: int) -> int:
    """The first byte of the character that byte `at` is in."""
    while 0 < at < len(text) and text[at] & 0xC0 == 0x80:
        at -= 1
    return at


def text_between(text: bytes, start: int, stop: int) -> str:
    """The characters that end within these bytes, so that neighbouring ranges join to the text."""
    return text[character_start(text, max(start, 0)) : character_start(text, stop)].decode()


def widened(text: bytes, start: int, stop: int) -> tuple[int, int]:
    """The bytes of all the characters that these bytes touch."""
    while character_start(text, stop) != stop:
        stop += 1
    return character_start(text, start), stop


def shared_bytes(first: bytes, second: bytes) -> int:
    """The length of the longest start that the two have in common."""
    # Most pairs differ early, and whole numbers find that place sooner than arrays do.
    length = min(len(first), len(second), _QUICK_BYTES)
    if difference := int.from_bytes(first[:length]) ^ int.from_bytes(second[:length]):
        return length - (difference.bit_length() + 7) // 8
    length = min(len(first), len(second))
    differing = np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)
    return int(differing.argmax()) if differing.any() else length
