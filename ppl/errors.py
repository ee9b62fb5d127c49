"""What the evaluator raises and warns."""


class PplError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


class BadRowError(PplError):
    """One document is malformed, and those after it can still be read."""


class PplWarning(UserWarning):
    """The run goes on, but the user should know how."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
