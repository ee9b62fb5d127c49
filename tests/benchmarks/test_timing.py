"""The order in which contenders are timed, and the flag for a late host. Clocks are imitated."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from benchmarks.support import measuring
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry, read_rows
from tests.benchmarks.support import machine


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def bench(tmp_path):
    return Bench("cpu", torch.device("cpu"), machine("CPU", "cpu"), tmp_path)


def enter(bench, name, function):
    bench(Entry("suite", "case", name, yardstick="a"), function, lambda answer: None, fewest_rounds=5)


def test_a_machine_that_slows_down_leaves_the_ratio_near_its_true_value(bench, clock, tmp_path):
    """Each call is 2% slower than the last. Timed one after the other, the ratio would be 2 · 1.02^7."""
    calls = itertools.count()

    def work(seconds):
        clock.now += seconds * 1.02 ** next(calls)

    enter(bench, "a", lambda: work(10))
    enter(bench, "b", lambda: work(20))
    bench.finish_case()
    rows = read_rows(tmp_path)
    assert [row.figures.rounds for row in rows] == [5, 5]
    assert [row.figures.ratio for row in rows] == [1, pytest.approx(2, rel=0.021)]


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (MemoryError, "out of memory")])
def test_a_contender_that_breaks_while_it_is_timed_leaves_the_others_their_rows(bench, clock, error, status):
    calls = itertools.count()

    def work(breaks):
        clock.now += 10
        if breaks and next(calls) == 3:
            raise error("the cause")

    enter(bench, "a", lambda: work(breaks=True))
    enter(bench, "b", lambda: work(breaks=False))
    if status == "failed":
        with pytest.raises(pytest.fail.Exception, match="a: the cause"):
            bench.finish_case()
    else:
        bench.finish_case()
    broken, sound = bench.rows
    assert (broken.status, broken.figures) == (status, None)
    assert (sound.figures.seconds, sound.figures.rounds, sound.figures.ratio) == (10, 5, None)


class Stream:
    """A GPU's queue, as two clocks: the host's, and the time at which the queued work will be done."""

    def __init__(self):
        self.host = self.device = 0.0

    def launch(self, host_seconds, device_seconds):
        self.host += host_seconds
        self.device = max(self.device, self.host) + device_seconds

    def synchronize(self):
        self.host = max(self.host, self.device)

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=self.synchronize)
        event.record = lambda: setattr(event, "at", max(self.device, self.host))
        event.query = lambda: event.at <= self.host
        event.elapsed_time = lambda later: 1000 * (later.at - event.at)
        return event


@pytest.mark.parametrize(
    ("host_seconds", "waits", "late"), [(0.004, False, False), (0.05, False, True), (0.0001, True, True)]
)
def test_a_time_is_the_devices_own_or_is_flagged(monkeypatch, host_seconds, waits, late):
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "Event", stream.event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: stream.launch(0, cycles / 2e9))
    monkeypatch.setattr(measuring, "_evict_l2", lambda device: None)

    def call():
        if waits:
            stream.synchronize()
        stream.launch(host_seconds, 0.001)

    timing = measuring.device_time(call, torch.device("cuda"))
    assert timing.host_late == late
    assert (timing.seconds == pytest.approx(0.001)) != late
