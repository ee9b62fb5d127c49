"""The flag for a late host. The GPU's clock is imitated."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.support import measuring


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
