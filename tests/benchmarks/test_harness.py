"""Suites under pytest-benchmark: their turns, their rows and its own options. The clock is imitated."""

import itertools
import json
import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytest_benchmark.session import PerformanceRegression

from benchmarks.support import measuring
from benchmarks.support.harness import MissingError
from benchmarks.support.rows import read_rows

ROOT = Path(__file__).parents[2]
SUITE = """
import pytest
from benchmarks.support.rows import Entry
from given import functions, suite

@pytest.mark.parametrize("contender", functions)
def test_it(bench, contender):
    def call():
        entry.facts["calls"] += 1
        return functions[contender]()

    def check(answer):
        assert answer is None, "off by 1"

    entry = Entry(suite, "case", contender, facts={"calls": 0})
    bench(entry, call, check, whole_job=True, once=contender == "once")
"""


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.spend = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def run_pytest(monkeypatch, tmp_path):
    """In this process, which has imported torch already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # The profiler takes a second to start.
    monkeypatch.setattr(measuring, "peak_extra_bytes", lambda function, device: function() or 0)
    # pytest-benchmark would take the session for one of xdist's.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # unraisableexception would collect the whole process's garbage after each session.
    plugins = "-ppytest_benchmark.plugin", "-pno:cacheprovider", "-pno:unraisableexception", "--assert=plain"
    return lambda *arguments: pytest.main([*plugins, *map(str, arguments), "--size=tiny"])


@pytest.fixture
def run_suite(run_pytest, clock, monkeypatch, tmp_path):
    def run(functions, *flags, suite="suite"):
        monkeypatch.setitem(sys.modules, "given", SimpleNamespace(functions=functions, suite=suite))
        (tmp_path / "test_given.py").write_text(SUITE)
        code = run_pytest("-p", "benchmarks.conftest", "test_given.py", "--results=results", *flags)
        del sys.modules["test_given"]
        return code, read_rows(tmp_path / "results")

    return run


def raising(error):
    def function():
        raise error

    return function


def test_a_machine_that_slows_down_leaves_the_ratio_near_its_true_value(run_suite, clock):
    """Each call is 2% slower than the last. Timed one after the other, the ratio would be 2 · 1.02^6."""
    calls = itertools.count()

    def work(seconds):
        clock.spend(seconds * 1.02 ** next(calls))

    code, (a, b) = run_suite({"a": lambda: work(10), "b": lambda: work(20)})
    assert (code, a.stats["rounds"], b.stats["rounds"]) == (0, 5, 5)
    assert b.stats["median"] / a.stats["median"] == pytest.approx(2, rel=0.021)


def test_the_samples_are_the_timed_calls_and_facts_are_saved_after_the_last(run_suite, clock):
    times = iter([100, 3, 1, 2, 6, 5, 4])
    functions = {"a": lambda: clock.spend(next(times)), "once": lambda: clock.spend(7)}
    _, (a, once) = run_suite(functions, "--benchmark-min-rounds=6", "--benchmark-save-data")
    assert (a.stats["data"], a.stats["median"], a.entry.facts) == ([3, 1, 2, 6, 5, 4], 3.5, {"calls": 7})
    assert (once.stats["data"], once.entry.facts) == ([7], {"calls": 1})


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (MemoryError, "out of memory")])
def test_a_contender_that_breaks_while_it_is_timed_leaves_the_others_their_rows(
    run_suite, clock, capsys, error, status
):
    calls = itertools.count()

    def work(breaks):
        clock.spend(10)
        if breaks and next(calls) == 3:
            raise error("the cause")

    code, (sound, broken) = run_suite({"a": lambda: work(breaks=True), "b": lambda: work(breaks=False)})
    assert code == ("a: the cause" in capsys.readouterr().out) == (status == "failed")
    assert (broken.status, broken.stats) == (status, {})
    assert (sound.stats["median"], sound.stats["rounds"]) == (10, 5)


def test_a_contender_that_fails_its_check_gets_a_row_and_is_never_timed(run_suite, tmp_path):
    functions = {
        "wrong": lambda: 1,
        "absent": raising(MissingError("needs a GPU")),
        "broken": raising(ImportError(f"no x in {tmp_path}/peer.py")),
        "large": raising(torch.OutOfMemoryError()),
    }
    code, rows = run_suite(functions)
    assert code == pytest.ExitCode.TESTS_FAILED
    assert [(row.status, row.note) for row in rows] == [
        ("wrong answer", "off by 1"),
        ("missing", "needs a GPU"),
        ("missing", "no x in peer.py"),
        ("out of memory", ""),
    ]
    assert [(row.stats, row.entry.facts["calls"]) for row in rows] == [({}, 1)] * 4


def test_a_suite_that_is_run_again_replaces_only_its_rows(run_suite, clock):
    run_suite({"a": lambda: clock.spend(1)}, suite="kept")
    run_suite({"a": lambda: clock.spend(2), "b": raising(ImportError())})
    _, rows = run_suite({"a": raising(ImportError()), "b": lambda: clock.spend(3)})
    assert [(row.entry.suite, row.entry.contender, row.stats.get("median")) for row in rows] == [
        ("kept", "a", 1),
        ("suite", "b", 3),
        ("suite", "a", None),
    ]


@pytest.mark.parametrize("calls", [0, 3])
def test_an_interrupted_case_saves_no_time(run_suite, clock, tmp_path, calls):
    counter = itertools.count()

    def interrupts():
        if next(counter) == calls:
            raise KeyboardInterrupt

    code, rows = run_suite({"a": lambda: clock.spend(1), "b": interrupts}, "--benchmark-json=session.json")
    assert (code, rows) == (pytest.ExitCode.INTERRUPTED, [])
    assert json.loads((tmp_path / "session.json").read_text())["benchmarks"] == []


def test_with_pytest_benchmark_disabled_answers_are_checked_and_nothing_is_saved(run_suite, capsys):
    code, rows = run_suite({"right": lambda: None, "wrong": lambda: 1}, "--benchmark-disable")
    assert (code, rows) == (pytest.ExitCode.TESTS_FAILED, [])
    assert "1 failed, 1 passed" in capsys.readouterr().out


def test_a_real_suite_is_autosaved_and_compared(run_pytest, monkeypatch, tmp_path, capsys):
    def run(seconds, *flags):
        monkeypatch.setattr(measuring, "device_time", lambda *_: measuring.Timing(seconds))
        return run_pytest(ROOT / "benchmarks/suites/test_op.py", "-k", "eager or quack", *flags)

    assert run(1.0, "--benchmark-autosave", "--results=results") == 0
    [saved] = tmp_path.glob(".benchmarks/*/0001_*.json")
    for path in saved, tmp_path / "results" / "benchmarks.json":
        text = path.read_text()
        found = json.loads(text)
        assert [each["stats"]["median"] for each in found["benchmarks"]] == [1]
        assert "needs a Hopper GPU" in [each["extra_info"]["note"] for each in found["untimed"]]
        assert not any(name in text for name in (f'"{platform.node()}"', str(ROOT), tmp_path.name))

    gate = "--benchmark-compare-fail=median:10%"
    assert run(1.05, "--benchmark-compare", gate) == 0
    printed = capsys.readouterr().out
    assert "eager PyTorch] (0001_" in printed
    assert "eager PyTorch] (NOW)" in printed
    for baseline in "--benchmark-compare", "--benchmark-compare=results/benchmarks.json":
        with pytest.raises(PerformanceRegression):
            run(1.2, baseline, gate)
