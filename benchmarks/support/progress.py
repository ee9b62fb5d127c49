"""A pytest plugin that notes a step's finished tests in a file, and leaves out those that it holds."""

import json
import os
from pathlib import Path

import pytest

from benchmarks.support.record import write_atomically

# Among a test's `user_properties`: it is not finished until a later test is. A case is timed after its last.
UNFINISHED = ("unfinished", True)


def pytest_configure(config: pytest.Config) -> None:
    path, step = Path(os.environ["BENCHMARK_PROGRESS"]), os.environ["BENCHMARK_STEP"]
    config.pluginmanager.register(Progress(path, step, is_worker=hasattr(config, "workerinput")))


class Progress:
    """The tests that are finished. Under pytest-xdist each worker reads them, and the controller writes."""

    def __init__(self, path: Path, step: str, is_worker: bool) -> None:
        self._path, self._is_worker = path, is_worker
        self._steps: dict[str, dict[str, bool]] = json.loads(path.read_text())
        self._earlier, self._finished = dict(self._steps[step]), self._steps[step]
        self._failed: set[str] = set()
        self._waiting: list[str] = []

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self._earlier])
        items[:] = [item for item in items if item.nodeid not in self._earlier]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.add(report.nodeid)
        if report.when != "teardown" or self._is_worker:
            return
        self._waiting.append(report.nodeid)
        if UNFINISHED not in map(tuple, report.user_properties):
            self._finished |= {name: name not in self._failed for name in self._waiting}
            self._waiting.clear()
            write_atomically(self._path, json.dumps(self._steps))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for name in (name for name, passed in self._earlier.items() if not passed):
            terminalreporter.line(f"FAILED in an earlier call: {name}")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Exit as one session that had run all the tests would."""
        if self._earlier and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            passed = all(self._earlier.values())
            session.exitstatus = pytest.ExitCode.OK if passed else pytest.ExitCode.TESTS_FAILED
