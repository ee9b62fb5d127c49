"""Child processes that start at once, because the server that forks them has imported torch."""

import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["ppl.api.scorer", "ppl.storage.folder", "ppl.cli", "scipy.special", "pandas", "pytest", "tests.tiny"]
)
# Only a hang takes this long.
PATIENCE = 240


@contextmanager
def child(function, *arguments):
    process = CONTEXT.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment():
    """For a command that must find this checkout, and stay on a CPU."""
    path = os.pathsep.join(sys.path)
    return os.environ | {
        "PYTHONPATH": path,
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore:The loss is above that of a uniform guess",
        "CUDA_VISIBLE_DEVICES": "",
    }
