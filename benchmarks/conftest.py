"""Options, fixtures and hooks of the benchmark suites.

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
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.stats import Metadata
from pytest_benchmark.utils import get_commit_info

from benchmarks.support.harness import Bench, Contender, Size, time_in_turns
from benchmarks.support.machine import Machine, default_device, describe_machine
from benchmarks.support.progress import UNFINISHED
from benchmarks.support.rows import UNTIMED, merge_json

MACHINE = pytest.StashKey[Machine]()
WAITING = pytest.StashKey[list[Contender]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    default = "gpu" if default_device().type == "cuda" else "cpu"
    parser.addoption("--size", choices=get_args(Size), default=default, help="which cases run")
    parser.addoption(
        "--results", type=Path, help="a folder that gets each case's rows once they are measured"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sized(name, tiny, cpu, gpu): the values of an argument at each size")
    config.stash[MACHINE], config.stash[WAITING] = describe_machine(default_device()), []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # This runs before pytest's own parametrization, and the marker nearest the test gives the outer loop.
    for marker in metafunc.definition.iter_markers("sized"):
        metafunc.parametrize(marker.args[0], marker.kwargs[metafunc.config.option.size], ids=str)


@pytest.fixture(scope="session")
def device() -> torch.device:
    return default_device()


@pytest.fixture
def bench(benchmark: BenchmarkFixture, device: torch.device, pytestconfig: pytest.Config) -> Bench:
    return Bench(benchmark, device, pytestconfig.stash[MACHINE], pytestconfig.stash[WAITING])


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


def pytest_benchmark_generate_machine_info(config: pytest.Config) -> dict[str, Any]:
    """The default names the host. With a date, every comparison would warn of another machine."""
    return {name: value for name, value in asdict(config.stash[MACHINE]).items() if name != "date"}


def pytest_benchmark_generate_commit_info() -> dict[str, Any]:
    """The default also names the checkout's folder and branch."""
    return {name: value for name, value in get_commit_info().items() if name in ("id", "dirty")}


def pytest_benchmark_update_json(benchmarks: list[Metadata], output_json: dict[str, Any]) -> None:
    output_json[UNTIMED] = [
        {"extra_info": it.extra_info} for it in benchmarks if it.has_error and it.extra_info
    ]
    for each in output_json["benchmarks"]:
        # The options are those of its own timing loop, which gave no sample.
        del each["options"]
        each["params"] = {name: str(value) for name, value in (each["params"] or {}).items()}


def _finish_case(config: pytest.Config) -> None:
    option, case = config.option, config.stash[WAITING]
    config.stash[WAITING] = []
    try:
        time_in_turns(case, default_device(), option.size, option.benchmark_min_rounds)
    finally:
        benchmarks = [contender.hand_over() for contender in case]
        # pytest-benchmark saves only when a session ends, which a killed one never does.
        if benchmarks and option.results:
            output_json = config.hook.pytest_benchmark_generate_json(
                config=config,
                benchmarks=benchmarks,
                include_data=option.benchmark_save_data,
                machine_info=pytest_benchmark_generate_machine_info(config),
                commit_info=pytest_benchmark_generate_commit_info(),
            )
            pytest_benchmark_update_json(benchmarks, output_json)
            merge_json(option.results, output_json)


def _case_of(item: pytest.Function) -> tuple[Any, dict[str, Any]]:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.function, {name: value for name, value in parameters.items() if name != "contender"}
