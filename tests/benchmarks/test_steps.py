"""Time limits, failures and wheels in the one GPU command."""

import json
import signal
import sys
import time

import psutil
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks.support import limits, record
from benchmarks.support.steps import STEPS, Step
from benchmarks.support.wheels import unpack
from tests.benchmarks.support import machine, write_wheel

# Only a kill stops the worker, which prints its id and stays.
STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
"""


def script(name, source, seconds=600):
    return Step(name, seconds, lambda setting, seconds: ["-c", source])


@pytest.fixture
def run_steps(monkeypatch, tmp_path):
    def run(steps, *flags):
        monkeypatch.setattr(command, "STEPS", steps)
        monkeypatch.setattr(
            sys, "argv", ["benchmarks", str(tmp_path), "--wheels", str(tmp_path / "none"), *flags]
        )
        code = command.main()
        return code, [(each.step, each.status) for each in record.Record.read(tmp_path).outcomes]

    monkeypatch.setattr(command, "SHORTEST_STEP_SECONDS", 0)
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("os.environ", dict(command.os.environ))
    return run


def has_ended(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_a_step_that_fails_crashes_or_hangs_does_not_stop_the_next(run_steps, tmp_path, capsys):
    steps = [
        script("fails", "raise ValueError('the cause')"),
        script("crashes", "import os; os.kill(os.getpid(), 9)"),
        script("hangs", STUBBORN + "time.sleep(600)", seconds=0.5),
        script("reads", f"print(open({str(tmp_path / 'run.json')!r}).read().count('status'), 'were saved')"),
    ]
    code, outcomes = run_steps(steps, "--rehearse")
    assert outcomes == [
        ("fails", "failed"),
        ("crashes", "failed"),
        ("hangs", "out of time"),
        ("reads", "passed"),
    ]
    assert code == 1
    printed = capsys.readouterr().out
    assert "ValueError: the cause" in printed
    assert "3 were saved" in printed


def test_a_steps_workers_end_with_it(run_steps, tmp_path):
    assert run_steps([script("leaves", STUBBORN)], "--rehearse") == (0, [("leaves", "passed")])
    assert has_ended(int(record.Record.read(tmp_path).outcomes[0].summary))


def test_no_step_starts_after_the_runs_own_limit(run_steps):
    assert run_steps([script("late", "")], "--rehearse", "--minutes", "0.1") == (1, [("late", "not started")])


def test_a_step_can_be_run_again_in_the_same_folder(run_steps):
    run_steps([script("a", ""), script("b", "raise SystemExit(1)")], "--rehearse")
    code, outcomes = run_steps([script("a", ""), script("b", "")], "--rehearse", "--only", "b")
    assert (code, outcomes) == (0, [("a", "passed"), ("b", "failed"), ("b", "passed")])


def test_without_a_gpu_it_points_to_the_rehearsal(run_steps, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="--rehearse"):
        run_steps([script("a", "")])


def test_limits_grow_with_the_minutes_and_take_over_those_of_steps_left_out():
    limits = [step.seconds for step in STEPS]
    doubled = command.share_time([step.name for step in STEPS], 16, rehearsal=False)
    assert [step.seconds for step in doubled] == pytest.approx([2 * limit for limit in limits])
    assert command.share_time(["op"], 8, rehearsal=False)[0].seconds == pytest.approx(sum(limits))


def test_a_folder_of_another_cards_results_is_refused(tmp_path):
    record.Record.begin(tmp_path, machine("NVIDIA L4"))
    with pytest.raises(SystemExit, match="NVIDIA L4"):
        record.Record.begin(tmp_path, machine("NVIDIA T4"))
    assert json.loads((tmp_path / "run.json").read_text())["machine"]["device"] == "NVIDIA L4"


def test_damaged_wheels_and_second_versions_are_left_out(tmp_path, capsys):
    wheels, target = tmp_path / "wheels", tmp_path / "unpacked"
    for version in "1.0", "2.0":
        write_wheel(wheels, "absent_peer", version=version)
    (wheels / "cut_short-1.0-py3-none-any.whl").write_bytes(b"PK")
    assert unpack(wheels, target) == ["absent_peer"]
    assert {path.name for path in target.iterdir()} == {"absent_peer", "absent_peer-1.0.dist-info"}
    assert "cut_short" in capsys.readouterr().err
