"""Errors and warnings, as one message each on standard error."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

from typer import Exit

from ppl.cli.flags import OutputFlags
from ppl.core.processes import is_one_of_many
from ppl.errors import PageError, PplError, PplWarning
from ppl.report.characters import make_printable

_STATUS_OF_ERROR = 2
STATUS_OF_INTERRUPT = 130


@contextmanager
def report_errors(
    outputs: OutputFlags | None = None, show_outcome: Callable[[Any], None] | None = None
) -> Iterator[None]:
    """Print the block's warnings, and turn its error or interrupt into a message and an exit status.

    A verb that can resume gives its `outputs`. `show_outcome` prints a result whose page failed.
    """
    # Each model of a leaderboard reads the text again, and meets the same warnings.
    say_once = cache(say)

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, PplWarning):
            say_once(f"Warning: {message}")
        else:
            show_others(message, category, *rest, **named)

    with warnings.catch_warnings():
        show_others, warnings.showwarning = warnings.showwarning, show
        try:
            yield
        except PplError as error:
            try:
                if isinstance(error, PageError) and show_outcome is not None:
                    with suppress(PplError):
                        show_outcome(error.outcome)
            finally:
                # Even if a gate ends the command with a status of its own.
                say(f"Error: {error}")
            raise Exit(_STATUS_OF_ERROR) from None
        except OSError as error:
            # Even asking whether a path exists can fail, if its name is too long or its folder is closed.
            if error.filename is None:
                raise
            say(f'Error: Cannot use "{error.filename}": {error.strerror}.')
            raise Exit(_STATUS_OF_ERROR) from None
        except KeyboardInterrupt:
            say(_explain_interrupt(outputs))
            raise Exit(STATUS_OF_INTERRUPT) from None


def _explain_interrupt(outputs: OutputFlags | None) -> str:
    if outputs is None:
        return "Interrupted."
    if outputs.out is None:
        return "Interrupted. With --out DIR, a run saves its work and can resume."
    return f'Interrupted. The work so far is saved in "{outputs.out}": run the same command again to resume.'


def say(message: str) -> None:
    if _is_first_to_say(message):
        print(make_printable(message), file=sys.stderr, flush=True)


def _is_first_to_say(message: str) -> bool:
    """Whether no other rank has said this. Under torchrun all meet most errors, and its store picks one."""
    if not is_one_of_many() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    from torch.distributed import TCPStore

    key = f"ppl/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{message!a}"
    try:
        store = TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=2)
        )
        return store.add(key, 1) == 1
    except RuntimeError:
        return True
