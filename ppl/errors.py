"""What the evaluator raises and warns, and how a message names an option."""

import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_on_command_line = ContextVar("on_command_line", default=False)
# The ordered sets that record each warning. None silences warnings.
_records: ContextVar[tuple[dict[str, None], ...] | None] = ContextVar("records", default=())
# The CPU's and Apple's allocators raise a plain RuntimeError, and so do cuBLAS, cuDNN and their kin.
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "invalid buffer size",
    "_alloc_failed",
    "_allocation_failed",
)


class PplError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


class BadRowError(PplError):
    """One document is malformed, and those after it can still be read."""


class PageError(PplError):
    """The run is done, but its page could not be written. `outcome` is what the run found."""

    def __init__(self, message: str, outcome: Any = None) -> None:
        super().__init__(message)
        self.outcome = outcome


class PplWarning(UserWarning):
    """The run goes on, but the user should know how."""


def warn(message: str) -> None:
    """Show a warning, and record it for the result. Python's filters decide only whether it is shown."""
    if _records.get() is not None:
        record_warnings([message])
        warnings.warn(message, PplWarning, stacklevel=2)


def record_warnings(messages: Sequence[str]) -> None:
    """For those that have been shown already, by an earlier call or by another process."""
    for record in _records.get() or ():
        record.update(dict.fromkeys(messages))


@contextmanager
def recording_warnings(record: dict[str, None] | None = None) -> Iterator[None]:
    """Add this block's warnings to `record`, or else to a new one that begins with those of the block around it."""
    record = dict.fromkeys(recorded_warnings()) if record is None else record
    token = _records.set((*(_records.get() or ()), record))
    try:
        yield
    finally:
        _records.reset(token)


def recorded_warnings() -> tuple[str, ...]:
    records = _records.get()
    return tuple(records[-1]) if records else ()


@contextmanager
def without_warnings() -> Iterator[None]:
    token = _records.set(None)
    try:
        yield
    finally:
        _records.reset(token)


def not_causal(what: str) -> PplError:
    return PplError(
        f"Perplexity needs a causal language model, which predicts each token from those before it, but {what}. "
        "Use a decoder-only model with its language-modelling head."
    )


def is_out_of_memory(error: BaseException) -> bool:
    # torch's own class is known by its name, so that this module imports no torch.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def option(name: str, value: object = None) -> str:
    """An option as the user would write it: a flag on the command line, and a keyword in Python."""
    if _on_command_line.get():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        return flag if value is None or isinstance(value, bool) else f"{flag} {shlex.quote(str(value))}"
    if value is None:
        return f"`{name}`"
    return f'`{name}="{value}"`' if isinstance(value, str) else f"`{name}={value}`"


def is_on_command_line() -> bool:
    return _on_command_line.get()


@contextmanager
def naming_flags() -> Iterator[None]:
    """Inside this block, messages name flags and not keywords."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)
