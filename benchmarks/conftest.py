"""Options and fixtures of the benchmark suites.

    pytest benchmarks/suites/test_op.py [--size=tiny|cpu|gpu] [--results=FOLDER]

A suite has one test for each contender on each case. `sized` gives the cases for each size, and a
yardstick must come first among the contenders:

    @pytest.mark.parametrize("contender", CONTENDERS)
    @pytest.mark.sized("case", tiny=[...], cpu=[...], gpu=[...])
    def test_speed(bench, device, case, contender):
        bench(Entry("suite", str(case), contender, yardstick="..."), function, check)

All the contenders of a case run before the next case, so a cache of one case's inputs is enough.
"""

from pathlib import Path
from typing import Any, get_args

import pytest
import torch

from benchmarks.support.harness import Bench, Session, Size
from benchmarks.support.machine import default_device, describe_machine

SESSION = pytest.StashKey[Session]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--size", choices=get_args(Size), help="which cases run (default: the device's own)")
    parser.addoption("--results", type=Path, help="a folder that gets each row as soon as it is measured")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sized(name, tiny, cpu, gpu): the values of an argument at each size")
    device = default_device()
    size = config.getoption("size") or ("gpu" if device.type == "cuda" else "cpu")
    config.stash[SESSION] = Session(size, device, describe_machine(device), config.getoption("results"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # This runs before pytest's own parametrization, and the marker nearest the test gives the outer loop.
    for marker in metafunc.definition.iter_markers("sized"):
        metafunc.parametrize(marker.args[0], marker.kwargs[metafunc.config.stash[SESSION].size], ids=str)


@pytest.fixture(scope="session")
def size(pytestconfig: pytest.Config) -> Size:
    return pytestconfig.stash[SESSION].size


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    return pytestconfig.stash[SESSION].device


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Bench:
    session = request.config.stash[SESSION]
    request.node.add_marker(pytest.mark.benchmark(timer=session.stopwatch))
    benchmark: Any = request.getfixturevalue("benchmark")
    return Bench(session, benchmark)
