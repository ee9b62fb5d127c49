"""A pytest plugin that calls each contender once and times nothing, to fill the compilers' caches on disk.

Under pytest-xdist this compiles on every core, where the timed run would compile on one.
"""

import os
from collections.abc import Callable, Iterator

import pytest
import torch


def pytest_sessionstart() -> None:
    if torch.cuda.is_available():
        from torch._inductor import config

        # What torch.compile's tuner would choose on a crowded GPU must not be kept for the timed run.
        config.autotune_local_cache = False
        # A peer that stores logits may then run out of memory, but only after it has been compiled.
        torch.cuda.set_per_process_memory_fraction(0.9 / int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Iterator[None]:
    def call_once(entry: object, function: Callable[[], object], *_: object, **__: object) -> None:
        with torch.no_grad():
            # Under --benchmark-disable, the fixture only makes the call.
            pyfuncitem.funcargs["benchmark"](function)

    pyfuncitem.funcargs["bench"] = call_once
    try:
        return (yield)
    except Exception as error:
        # The timed run records what is missing or broken.
        pytest.skip(type(error).__name__)
