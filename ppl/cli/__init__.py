"""The `ppl` command. torch and transformers are imported only once there is work for them."""

import atexit
import os
import signal
import sys
from contextlib import suppress

from ppl.cli.commands import app
from ppl.cli.messages import STATUS_OF_INTERRUPT
from ppl.cli.signals import StopSignals, exit_by_signal


def main() -> None:
    # lm-eval's command line is its own, signals included.
    signals = None if sys.argv[1:2] == ["lm-eval"] else StopSignals()
    is_interrupted = False
    try:
        app(prog_name="ppl")
    except SystemExit as exit:
        is_interrupted = exit.code == STATUS_OF_INTERRUPT
        raise
    finally:
        # Whatever a library has made of the interrupt. Every file is closed by now.
        if signals and signals.received:
            exit_by_signal(signals.received)
        if is_interrupted:
            exit_by_signal(signal.SIGINT)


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
