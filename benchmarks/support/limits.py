"""Run a command under a time limit, and leave none of its processes behind."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

# After an interrupt, pytest needs a moment to print the failures that it has seen.
GRACE_SECONDS = 6
PR_SET_PDEATHSIG = 1


def run_within(
    seconds: float, command: list[str], environment: dict[str, str], directory: Path, log: Path
) -> tuple[int | None, str]:
    """Return the exit status, or None if time ran out, and the output, which also goes to `log` as it comes."""
    with log.open("a+b", buffering=0) as file:
        file.write(f"\n$ {shlex.join(command)}\n".encode())
        start = file.tell()
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _stop(process)
        file.seek(start)
        return code, file.read().decode(errors="replace")


def _die_with_parent() -> None:
    """A step that outlived a killed call would write into the next call's folder."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Workers that outlived their step would disturb the next one's timings."""
    for stop in signal.SIGINT, signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, stop)
            process.wait(GRACE_SECONDS)
