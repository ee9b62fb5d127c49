"""What the command does when the machine lets it down, or the user stops it."""

import errno
import json
import os
import sys
import threading
from pathlib import Path

import pytest

import ppl
from ppl.cli import main
from ppl.inputs.readers import limits
from ppl.tokenizing.tokenizer import LONG_TEXT_BYTES, FastTokenizer
from tests import processes, tiny
from tests.storage.corpus import Batches


def test_a_page_that_does_not_fit_leaves_the_old_one_and_the_result_is_printed(
    ppl_command, model, monkeypatch
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    ppl_command("score", model, "--text", "cold stone", "--html", "page.html")
    old = Path("page.html").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    outcome = ppl_command("score", model, "--text", "the river", "--html", "page.html", "--json")
    assert (outcome.exit_code, json.loads(outcome.stdout)["documents"]) == (2, 1)
    assert "No space left" in outcome.stderr
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("page.html", old)]


ITEM = json.dumps({"text": "the river", "prompt": "the river", "choices": [" cold", " warm"]})


def run_without_standard_output(folder, is_closed_pipe, words):
    os.chdir(folder)
    if is_closed_pipe:
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open("/dev/full", os.O_WRONLY)
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(writer, 1)
    sys.argv = ["ppl", *words]
    main()


def status_and_errors(folder, is_closed_pipe, *words):
    (folder / "rows.jsonl").write_text(ITEM)
    with processes.child(run_without_standard_output, folder, is_closed_pipe, words) as process:
        return processes.exit_code(process), (folder / "errors").read_text()


@pytest.mark.parametrize("flags", [[], ["--json"], ["--show-tokens"]])
def test_standard_output_on_a_full_disk_gets_a_message(model, tmp_path, flags):
    status, errors = status_and_errors(tmp_path, False, "score", model, "rows.jsonl", *flags)
    assert (status, errors.endswith("standard output: No space left on device.\n")) == (2, True)


def test_the_items_are_written_though_standard_output_fails(model, tmp_path):
    status, _ = status_and_errors(tmp_path, False, "choose", model, "rows.jsonl", "-o", "items.jsonl")
    assert (status, len(json.loads((tmp_path / "items.jsonl").read_text())["logprobs"])) == (2, 2)


def test_a_reader_that_stops_early_is_no_error_and_the_gate_still_decides(model, tmp_path):
    status, errors = status_and_errors(
        tmp_path, True, "compare", model, model, "rows.jsonl", "--max-ratio=0.5"
    )
    assert (status, "Error" in errors) == (3, False)


@pytest.mark.parametrize("words", ["compare a b", "compare M M rows.jsonl", "leaderboard M N -i rows.jsonl"])
def test_a_page_that_fails_hides_neither_the_result_nor_the_gate(ppl_command, model, words):
    Path("rows.jsonl").write_text(ITEM)
    Path("N").symlink_to(model)
    for run in {"a", "b"} & set(words.split()):
        ppl_command("score", model, "rows.jsonl", "--out", run)
    command = [model if word == "M" else word for word in words.split()]
    outcome = ppl_command(*command, "--html", "/dev/full", "--max-ratio", 0.5)
    assert (outcome.exit_code, "1.0000" in outcome.stdout) == (3, True)
    assert "The page cannot be written" in outcome.stderr


@pytest.mark.parametrize("command", ["score", "choose", "words"])
def test_ctrl_c_advises_out_only_where_there_is_one(ppl_command, model, command):
    def interrupt(_):
        raise KeyboardInterrupt

    Path("rows.jsonl").write_text(ITEM)
    with Batches(interrupt):
        outcome = ppl_command(command, model, "rows.jsonl")
    assert (outcome.exit_code, "--out" in outcome.stderr) == (130, command == "score")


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
    pieces_done, interrupted, encode = [], threading.Event(), FastTokenizer._in_one_call

    def counting(tokenizer, backend, texts):
        if any(len(text) > 100 for text in texts):
            pieces_done.append(interrupted.wait(processes.PATIENCE))
        return encode(tokenizer, backend, texts)

    def interrupt(_):
        raise KeyboardInterrupt

    scorer = ppl.Scorer(tiny.model(), tiny.tokenizer())
    monkeypatch.setattr(FastTokenizer, "_in_one_call", counting)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    with Batches(interrupt), pytest.raises(KeyboardInterrupt):
        scorer.score([*["the river"] * 64, "the river " * LONG_TEXT_BYTES])
    interrupted.set()
    for thread in threading.enumerate():
        if thread.name.startswith("ppl-tokenize"):
            thread.join()
    assert len(pieces_done) <= 1
