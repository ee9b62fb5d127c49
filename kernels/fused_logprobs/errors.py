"""The op's one error type."""


class InputError(ValueError):
    """An argument that the caller can mend. The message names the cause and the remedy."""
