"""The `ppl` command. torch and transformers are imported only once there is work for them."""

import atexit
import os
import sys
from contextlib import suppress

from ppl.cli.commands import app
from ppl.cli.messages import STATUS_OF_INTERRUPT


def main() -> None:
    try:
        app(prog_name="ppl")
    except SystemExit as exit:
        if exit.code == STATUS_OF_INTERRUPT:
            # Every file is closed by now. Do not wait for a thread that is inside a long call to a tokenizer.
            os._exit(STATUS_OF_INTERRUPT)
        raise


def program() -> None:
    """`main`, as a process of its own. Python would take over a second to free torch and transformers at the end."""
    try:
        main()
    except SystemExit as exit:
        # lm-eval's tasks and loggers may count on Python to close their files.
        if isinstance(exit.code, int) and "lm_eval" not in sys.modules:
            atexit._run_exitfuncs()
            # If the output cannot be written, Python says so as it exits.
            with suppress(OSError):
                for stream in (sys.stdout, sys.stderr):
                    print(end="", file=stream, flush=True)
                os._exit(exit.code)
        raise
