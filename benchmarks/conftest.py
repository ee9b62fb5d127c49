"""Options and fixtures of the benchmark suites.

    pytest benchmarks/suites/test_op.py [--size=tiny|cpu|gpu] [--results=FOLDER]

A suite has one test for each contender on each case. `sized` gives the cases for each size:

    @pytest.mark.parametrize("contender", CONTENDERS)
    @pytest.mark.sized("case", tiny=[...], cpu=[...], gpu=[...])
    def test_speed(bench, device, case, contender):
        bench(Entry("suite", str(case), contender, yardstick="..."), function, check)

Each test checks its contender. After a case's last test, all its contenders are timed in turns. Then the next
case begins, so a cache of one case's inputs is enough.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import pytest
import torch

from benchmarks.report.tables import describe_row
from benchmarks.support.harness import Bench, Size
from benchmarks.support.machine import default_device, describe_machine
from benchmarks.support.progress import UNFINISHED

BENCH = pytest.StashKey[Bench]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--size", choices=get_args(Size), help="which cases run (default: the device's own)")
    parser.addoption(
        "--results", type=Path, help="a folder that gets each case's rows as soon as they are measured"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sized(name, tiny, cpu, gpu): the values of an argument at each size")
    device = default_device()
    size = config.getoption("size") or ("gpu" if device.type == "cuda" else "cpu")
    config.stash[BENCH] = Bench(size, device, describe_machine(device), config.getoption("results"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # This runs before pytest's own parametrization, and the marker nearest the test gives the outer loop.
    for marker in metafunc.definition.iter_markers("sized"):
        metafunc.parametrize(marker.args[0], marker.kwargs[metafunc.config.stash[BENCH].size], ids=str)


@pytest.fixture(scope="session")
def size(pytestconfig: pytest.Config) -> Size:
    return pytestconfig.stash[BENCH].size


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    return pytestconfig.stash[BENCH].device


@pytest.fixture
def bench(pytestconfig: pytest.Config) -> Bench:
    return pytestconfig.stash[BENCH]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Function, nextitem: pytest.Function | None) -> Iterator[None]:
    yield
    if nextitem and _case_of(nextitem) == _case_of(item):
        item.user_properties.append(UNFINISHED)
    else:
        item.config.stash[BENCH].finish_case()


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for row in config.stash[BENCH].rows:
        terminalreporter.line(f"{row.entry.case} | {row.entry.contender} | {describe_row(row)}")


def _case_of(item: pytest.Function) -> tuple[Any, dict[str, Any]]:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.function, {name: value for name, value in parameters.items() if name != "contender"}
