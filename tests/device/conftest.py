"""Each test of this folder runs in one other process, which has the simulated device and no hub."""

import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from tests.processes import PATIENCE

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # transformers would load weights on other threads, where nothing places them.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "0",
    "PYTHONWARNINGS": "ignore:The loss is above that of a uniform guess",
}


@pytest.fixture(scope="session", autouse=True)
def process():
    """Spawned, since the libraries read their environment as they are imported."""
    if sys.platform != "linux":
        pytest.skip("the simulated device needs Linux")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, _ENVIRONMENT):
            pool.submit(_call, "tests.device.simulated", "install", {}).result(PATIENCE)
        yield pool


def _call(module, function, arguments):
    try:
        getattr(importlib.import_module(module), function)(**arguments)
    except (AssertionError, pytest.fail.Exception) as failure:
        # pytest does not explain this process's assertions, so the test's variables have to.
        stack = traceback.StackSummary.extract(traceback.walk_tb(failure.__traceback__), capture_locals=True)
        raise AssertionError(f"{failure}\n{''.join(stack.format()[1:])}") from None


def pytest_pyfunc_call(pyfuncitem):
    """The test's arguments are pickled, so its fixtures give paths and plain values."""
    test, values = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    values["process"].submit(_call, test.__module__, test.__name__, arguments).result(PATIENCE)
    return True


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder of tiny checkpoints."""
    from tests.device.jobs import save_models

    return save_models(tmp_path_factory.mktemp("models"))
