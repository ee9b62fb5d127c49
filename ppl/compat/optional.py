"""Say what to install when a drop-in's library is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from ppl.errors import PplError


class MissingLibraryError(PplError, ModuleNotFoundError):
    """An import error to Python code, and a plain message on the command line."""


@contextmanager
def importing(module: str, distribution: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise
        raise MissingLibraryError(
            f"This drop-in needs {distribution}. Install it with: pip install {distribution}"
        ) from error
