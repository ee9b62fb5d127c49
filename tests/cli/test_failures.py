"""What the command does when the machine lets it down, or the user stops it."""

import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import ppl
from ppl.cli import main
from ppl.inputs.readers import limits
from ppl.tokenizing.pieces import PIECE_CHARACTERS, Piece
from tests import processes, tiny
from tests.storage.corpus import Batches


def test_a_page_that_does_not_fit_leaves_the_old_one_and_the_result_is_printed(
    ppl_command, model, monkeypatch
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    outcome = ppl_command("score", model, "--text", "the river", "--html", "page.html", "--json")
    assert (outcome.exit_code, json.loads(outcome.stdout)["documents"]) == (2, 1)
    assert "No space left" in outcome.stderr
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("page.html", "old")]


def run_into_a_full_disk(model, errors, flags):
    for descriptor, path in ((1, "/dev/full"), (2, errors)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["ppl", "score", model, "--text", "the river", *flags]
    main()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_standard_output_on_a_full_disk_gets_a_message(model, tmp_path, flags):
    with processes.child(run_into_a_full_disk, model, tmp_path / "errors", flags) as process:
        assert processes.exit_code(process) == 2
    assert (tmp_path / "errors").read_text().endswith("standard output: No space left on device.\n")


WITH_AN_EXIT_HANDLER = """
import atexit, runpy

atexit.register(print, "left in the buffer", end="")
runpy.run_module("ppl")
"""


@pytest.mark.parametrize(("arguments", "status"), [(["--version"], 0), (["score", "model", "absent.txt"], 2)])
def test_the_quick_exit_keeps_the_status_the_exit_handlers_and_the_output(arguments, status):
    command = [sys.executable, "-c", WITH_AN_EXIT_HANDLER, *arguments]
    environment = processes.environment() | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (status, ["left in the buffer"])


def test_an_id_outside_the_vocabulary_is_a_bad_row(ppl_command, model):
    Path("rows.jsonl").write_text("[5, 6, 7]\n[5, 999]\n")
    assert (
        "rows.jsonl, line 2: token id 999 at position 1" in ppl_command("score", model, "rows.jsonl").stderr
    )
    figures = json.loads(ppl_command("score", model, "rows.jsonl", "--skip-bad-rows", "--json").stdout)
    assert (figures["tokens"], figures["skipped_rows"]) == (2, 1)


def test_joining_stops_as_soon_as_the_limit_is_passed(ppl_command, model, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_FILE_BYTES", 100)
    Path("rows.jsonl").write_text('"the river"\n' * 20 + "not JSON")
    outcome = ppl_command("score", model, "rows.jsonl", "--join")
    assert (outcome.exit_code, "over the limit of 100 bytes" in outcome.stderr) == (2, True)
    assert ppl_command("score", model, "rows.jsonl", "--join", "--limit", 5).exit_code == 0


def test_lack_of_memory_for_a_document_gets_a_message():
    def rows():
        yield "the river"
        raise MemoryError

    with pytest.raises(ppl.PplError, match="Out of memory while reading"):
        ppl.perplexity(tiny.model(), rows(), tokenizer=tiny.tokenizer())


def test_ctrl_c_ends_the_tokenizing_of_a_huge_document(monkeypatch):
    pieces_done, interrupted, of = [], threading.Event(), Piece.of

    def counting(*arguments):
        pieces_done.append(interrupted.wait(processes.PATIENCE))
        return of(*arguments)

    def interrupt(_):
        raise KeyboardInterrupt

    scorer = ppl.Scorer(tiny.model(), tiny.tokenizer())
    monkeypatch.setattr(Piece, "of", counting)
    with Batches(interrupt), pytest.raises(KeyboardInterrupt):
        scorer.score([*["the river"] * 64, "the river " * PIECE_CHARACTERS])
    interrupted.set()
    for thread in threading.enumerate():
        if thread.name.startswith("ppl-tokenize"):
            thread.join()
    assert len(pieces_done) <= 1
