"""The command as a process of its own: its descriptors and its signals."""

import atexit
import ctypes
import json
import os
import pty
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import ppl
from ppl.cli import main, signals
from tests import processes, tiny
from tests.storage.corpus import TEXTS, Batches, assert_whole

ROW = json.dumps({"text": "the river", "prompt": "the river", "choices": [" cold", " warm"]}) + "\n"
HEADER = "document\tid\tword\tstart\tend\tlogprob\tbits\ttokens\n"
NOISES = ("python", "original", "descriptor", "C", "exit")


def command(folder, words, before, stdout):
    os.chdir(folder)
    os.environ |= {"TERM": "xterm-256color"}
    os.environ.pop("NO_COLOR", None)
    tempfile.tempdir = str(folder / "tmp")
    os.dup2(os.open("stdin", os.O_RDONLY | os.O_CREAT), 0)
    for descriptor, name in enumerate((stdout, "stderr"), 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = ["ppl", *words]
    try:
        with Batches(before):
            main()
    finally:
        # A forked child leaves these out as it exits.
        atexit._run_exitfuncs()
        sys.__stdout__.flush()
        ctypes.CDLL(None).fflush(None)


def nothing(batches):
    pass


@pytest.fixture
def run(tmp_path, model):
    """Gives the exit status, standard output and standard error. `before` is called at each call of the op."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "stdout").touch()
    (tmp_path / "rows.jsonl").write_text(ROW)
    (tmp_path / "long.json").write_text(json.dumps(TEXTS))

    def start(words, before=nothing, stdout="stdout"):
        words = [model if word == "M" else word for word in words.split()]
        with processes.child(command, tmp_path, words, before, stdout) as process:
            status = processes.exit_code(process)
        return status, (tmp_path / "stdout").read_text(), (tmp_path / "stderr").read_text()

    return start


def chatter(batches):
    print("noise of python")
    print("noise of original", file=sys.__stdout__)
    os.write(1, b"noise of descriptor\n")
    ctypes.CDLL(None).puts(b"noise of C")
    atexit.register(print, "noise of exit")


@pytest.mark.parametrize(
    ("words", "start", "lines"),
    [
        ("score M rows.jsonl --json", '{\n  "', None),
        ("compare M M rows.jsonl", "Verdict", None),
        ("leaderboard M M -i rows.jsonl --csv", "rank,", 3),
        ("words M rows.jsonl", HEADER, 3),
        ("words M rows.jsonl -o /dev/stdout", HEADER, 3),
        ("choose M rows.jsonl -o /dev/stdout", '{"index": 0', 1),
    ],
)
def test_standard_output_holds_the_result_alone(run, words, start, lines):
    status, output, errors = run(words, chatter)
    assert (status, output[: len(start)], "noise of" in output) == (0, start, False), errors
    assert lines in (None, output.count("\n"))
    assert [source for source in NOISES if f"noise of {source}" not in errors] == []


def test_a_page_on_standard_output_follows_what_is_there_and_the_summary_moves(run, tmp_path):
    (tmp_path / "stdout").write_text("my log\n")
    status, output, errors = run("score M rows.jsonl --html /dev/stdout")
    assert (status, output[:22], output.rstrip()[-7:]) == (0, "my log\n<!doctype html>", "</html>")
    assert "Perplexity" in errors


def test_a_terminal_keeps_its_colours_though_standard_error_is_a_file(run):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as terminal, os.fdopen(theirs, "rb"):
        assert run("score M rows.jsonl", stdout=os.ttyname(theirs))[0] == 0
        assert b"\x1b[2mPerplexity" in terminal.read(4096)


def test_a_file_on_standard_input_is_not_replaced(run, tmp_path):
    table = HEADER + "0\t\told\t0\t3\t-1.5\t2.164\t1\n"
    (tmp_path / "a.tsv").write_text(table)
    (tmp_path / "stdin").symlink_to("a.tsv")
    status, _, errors = run("words M - -o a.tsv")
    assert (status, "among the inputs" in errors, (tmp_path / "a.tsv").read_text()) == (2, True, table)


def unfinished():
    return [*Path().glob(".*.draft"), *Path("tmp").glob("ppl-*/base/reference")]


def terminate(batches):
    if unfinished():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)


def terminate_inside_c(batches):
    """As in a download: the signal is delivered, but Python's thread does not come back to handle it."""
    if unfinished():
        signals._GRACE_SECONDS = 0.1
        threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
        ctypes.CDLL(None).sleep(processes.PATIENCE * 2)


@pytest.mark.parametrize("stop", [terminate, terminate_inside_c])
@pytest.mark.parametrize("words", ["words M long.json -o a.tsv", "leaderboard M M -i long.json"])
def test_sigterm_leaves_no_draft_and_no_temporary_folder(run, tmp_path, words, stop):
    status, output, errors = run(f"{words} --batch-tokens 256", stop)
    left = [*tmp_path.glob(".*"), *tmp_path.glob("*.tsv"), *tmp_path.glob("tmp/ppl-*")]
    assert (status, output, left, "Traceback" in errors) == (143, "", [], False)


def hang_up(batches):
    if batches == 3:
        signal.raise_signal(signal.SIGHUP)


def test_a_run_that_a_signal_stopped_says_so_and_resumes(run, tmp_path):
    words = "score M long.json --out run --json --batch-tokens 500"
    status, _, errors = run(words, hang_up)
    assert (status, "run the same command again" in errors) == (129, True)
    assert_whole(tmp_path / "run", json.loads(run(words)[1]))


def end_a_worker(batches):
    signals._GRACE_SECONDS = 0
    if batches == 0:
        if not (worker := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM


def test_a_library_may_end_its_forked_worker(run):
    status, _, errors = run("score M rows.jsonl", end_a_worker)
    assert status == 0, errors


def test_a_python_program_keeps_its_handler_and_its_standard_output():
    before, seen = (signal.getsignal(signal.SIGTERM), sys.stdout), set()
    with Batches(lambda _: seen.add((signal.getsignal(signal.SIGTERM), sys.stdout))):
        ppl.leaderboard([tiny.model(), tiny.model(1)], "the river", tokenizer=tiny.tokenizer())
    assert seen == {before}
