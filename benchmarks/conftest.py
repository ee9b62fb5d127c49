"""Options and fixtures of the benchmark suites.

    pytest benchmarks/suites/test_op.py [--size=tiny|cpu|gpu] [--results=FOLDER] [--benchmark-...]

A suite has one test for each contender on each case. `sized` gives the cases for each size:

    @pytest.mark.parametrize("contender", CONTENDERS)
    @pytest.mark.sized("case", tiny=[...], cpu=[...], gpu=[...])
    def test_speed(bench, device, case, contender):
        bench(Entry("suite", str(case), contender, yardstick="..."), function, check)

Each test checks its contender. After a case's last test, all its contenders are timed in turns, and each test's
`benchmark` fixture gets its samples. Then the next case begins, so a cache of one case's inputs is enough.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.support.harness import Bench, Contender, Size, time_in_turns
from benchmarks.support.machine import default_device, describe_machine
from benchmarks.support.progress import UNFINISHED
from benchmarks.support.saving import Saving

SAVING = pytest.StashKey[Saving]()
WAITING = pytest.StashKey[list[Contender]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    default = "gpu" if default_device().type == "cuda" else "cpu"
    parser.addoption("--size", choices=get_args(Size), default=default, help="which cases run")
    parser.addoption(
        "--results", type=Path, help="a folder that gets each case's rows once they are measured"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sized(name, tiny, cpu, gpu): the values of an argument at each size")
    config.stash[SAVING], config.stash[WAITING] = Saving(describe_machine(default_device())), []
    config.pluginmanager.register(config.stash[SAVING])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # This runs before pytest's own parametrization, and the marker nearest the test gives the outer loop.
    for marker in metafunc.definition.iter_markers("sized"):
        metafunc.parametrize(marker.args[0], marker.kwargs[metafunc.config.option.size], ids=str)


@pytest.fixture(scope="session")
def device() -> torch.device:
    return default_device()


@pytest.fixture
def bench(benchmark: BenchmarkFixture, device: torch.device, pytestconfig: pytest.Config) -> Bench:
    return Bench(benchmark, device, pytestconfig.stash[SAVING].machine, pytestconfig.stash[WAITING])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Function, nextitem: pytest.Function | None) -> Iterator[None]:
    # Before the teardown, so that a module's fixtures last until its last case has been timed.
    try:
        if nextitem and _case_of(nextitem) == _case_of(item):
            item.user_properties.append(UNFINISHED)
        else:
            _finish_case(item.config)
    finally:
        yield


def _finish_case(config: pytest.Config) -> None:
    option = config.option
    case, config.stash[WAITING] = config.stash[WAITING], []
    try:
        time_in_turns(case, default_device(), option.size, option.benchmark_min_rounds)
    finally:
        for contender in case:
            contender.hand_over()
        if case and option.results:
            config.stash[SAVING].save_case(config, [each.benchmark.stats for each in case], option.results)


def _case_of(item: pytest.Function) -> tuple[Any, dict[str, Any]]:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.function, {name: value for name, value in parameters.items() if name != "contender"}
