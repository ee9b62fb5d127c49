"""Time limits, failures and wheels in the one GPU command."""

import json
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks.support import limits, record, wheels
from benchmarks.support.steps import PYTEST, ROOT, STEPS, Step
from benchmarks.support.wheels import unpack
from tests.benchmarks.support import machine, write_wheel

# Only a kill stops the worker, which prints its id and stays.
STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
"""


def script(name, source, seconds=600):
    return Step(name, seconds, lambda setting: ["-c", source])


@pytest.fixture
def run_steps(monkeypatch, tmp_path):
    def run(steps, *flags, folder=tmp_path):
        monkeypatch.setattr(command, "STEPS", steps)
        monkeypatch.setattr(
            sys, "argv", ["benchmarks", str(folder), "--wheels", str(tmp_path / "wheels"), *map(str, flags)]
        )
        code = command.main()
        return code, [(each.step, each.status) for each in record.Record.read(folder).outcomes]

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
    # The three that had ended, and the one that was running.
    assert "4 were saved" in printed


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


def test_limits_grow_with_a_longer_call_and_do_not_shrink_with_a_shorter_one():
    for minutes, scale in (16, 2), (2, 1):
        limits = [step.seconds for step in command.choose_steps([], minutes, rehearsal=False)]
        assert limits == pytest.approx([scale * step.seconds for step in STEPS])


# Its second case interrupts it once, as the end of a call would.
SUITE = """
from pathlib import Path
import pytest
from benchmarks.support.progress import UNFINISHED

HERE = Path(__file__).parent

@pytest.mark.parametrize("contender", ["a", "b"])
@pytest.mark.parametrize("case", [1, 2, 3])
def test_it(request, case, contender):
    with (HERE / "ran").open("a") as file:
        file.write(f"{case}{contender} ")
    if contender == "a":
        request.node.user_properties.append(UNFINISHED)
    elif case == 2 and not (HERE / "interrupted").exists():
        (HERE / "interrupted").touch()
        raise KeyboardInterrupt
    assert (case, contender) != FAILING
"""


@pytest.mark.parametrize(("failing", "status"), [(None, "passed"), ((1, "b"), "failed")])
def test_a_later_call_goes_on_at_the_case_that_was_cut_short(
    run_steps, monkeypatch, tmp_path, failing, status
):
    def run_within(*arguments):
        code, output = limits.run_within(*arguments)
        return None if code == pytest.ExitCode.INTERRUPTED else code, output

    monkeypatch.setattr(command, "run_within", run_within)
    (tmp_path / "test_suite.py").write_text(SUITE.replace("FAILING", str(failing)))
    suite = Step("suite", 600, lambda setting: [*PYTEST, str(tmp_path / "test_suite.py")])
    steps, first, second = [script("once", ""), suite], tmp_path / "first", tmp_path / "second"
    cut_short = [("once", "passed"), ("suite", "out of time")]
    assert run_steps(steps, "--rehearse", folder=first) == (1, cut_short)
    code, outcomes = run_steps(steps, "--rehearse", "--from", first, folder=second)
    assert (code, outcomes) == (status == "failed", [*cut_short, ("suite", status)])
    assert (tmp_path / "ran").read_text().split() == ["1a", "1b", "2a", "2b", "2a", "2b", "3a", "3b"]
    assert len(record.Record.read(first).outcomes) == 2


# `python -m benchmarks` with one step, and without torch's slow import.
CALL = """
import sys
from pathlib import Path
from benchmarks import __main__ as command
from benchmarks.support import record, steps

folder, suite = map(Path, sys.argv[1:])
step = steps.Step("suite", 600, lambda setting: [*steps.PYTEST, str(suite)])
setting = steps.Setting(folder, folder, 1, True)
command.run_step(step, command.Schedule([step], record.Record.read(folder), setting, set()), float("inf"))
"""
KILLS_ITS_CALL = """import os, time
        (HERE / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), 9)
        time.sleep(60)"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a step with its parent")
def test_a_call_that_is_killed_takes_its_step_along_and_the_next_goes_on_at_its_case(run_steps, tmp_path):
    suite, folder = tmp_path / "test_suite.py", tmp_path / "results"
    suite.write_text(SUITE.replace("FAILING", "None").replace("raise KeyboardInterrupt", KILLS_ITS_CALL))
    run_steps([], "--rehearse", folder=folder)
    assert subprocess.run([sys.executable, "-c", CALL, folder, suite], cwd=ROOT).returncode == -9
    assert has_ended(int((tmp_path / "pid").read_text()))
    step = Step("suite", 600, lambda setting: [*PYTEST, str(suite)])
    assert run_steps([step], "--rehearse", folder=folder) == (
        0,
        [("suite", "out of time"), ("suite", "passed")],
    )
    assert (tmp_path / "ran").read_text().split() == ["1a", "1b", "2a", "2b", "2a", "2b", "3a", "3b"]


def tuner(table):
    return Step(
        "tiles",
        600,
        lambda setting: ["-c", f"open({str(setting.folder / 'tiles.json')!r}, 'w').write({table!r})"],
    )


SHOWS_TILES = script(
    "op", "import os; print(open(os.environ.get('FUSED_LOGPROBS_TILES', os.devnull)).read())"
)


def test_a_later_call_runs_on_the_earlier_tiles_or_says_loudly_that_it_does_not(run_steps, tmp_path, capsys):
    steps, first = [tuner("tuned"), SHOWS_TILES], tmp_path / "first"
    run_steps(steps, "--rehearse", "--only", "tiles", folder=first)
    run_steps(steps, "--rehearse", "--from", first, folder=tmp_path / "second")
    printed = capsys.readouterr().out
    assert re.search(r"op: passed, \d+ s. tuned", printed)
    assert "UNTUNED" not in printed
    run_steps(steps, "--rehearse", "--only", "op", folder=tmp_path / "third")
    before, after = capsys.readouterr().out.split("op: passed")
    assert "UNTUNED TILES" in before
    assert "UNTUNED TILES" in after


def test_what_ran_on_other_tiles_runs_again_and_nothing_else_does(run_steps):
    warm_up = replace(script("warm-up", ""), prepares=("op",))
    steps = [tuner("tuned"), warm_up, SHOWS_TILES]
    run_steps(steps, "--rehearse", "--only", "warm-up", "op")
    run_steps(steps, "--rehearse")
    code, outcomes = run_steps(steps, "--rehearse")
    assert (code, [step for step, _ in outcomes]) == (0, ["warm-up", "op", "tiles", "warm-up", "op"])


def test_a_wrong_earlier_folder_is_refused_and_nothing_is_overwritten(run_steps, tmp_path):
    steps, first, second = [script("a", "")], tmp_path / "first", tmp_path / "second"
    with pytest.raises(SystemExit, match="not an earlier call's folder"):
        run_steps(steps, "--rehearse", "--from", first, folder=second)
    run_steps(steps, "--rehearse", folder=first)
    run_steps([script("b", "")], "--rehearse", folder=second)
    with pytest.raises(SystemExit, match="holds results already"):
        run_steps(steps, "--rehearse", "--from", first, folder=second)
    assert [each.step for each in record.Record.read(second).outcomes] == ["b"]


def test_missing_peers_are_named_before_anything_else(run_steps, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(wheels, "PEERS", {"carried_peer": "Carried", "absent_peer": "Absent"})
    write_wheel(tmp_path / "wheels", "carried_peer")
    run_steps([script("a", "")], "--rehearse")
    assert capsys.readouterr().out.splitlines()[1] == "MISSING PEERS: Absent."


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
