"""`ppl score`, as a user types it."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ppl
from ppl.report.text import summary
from tests import processes, tiny
from tests.storage.corpus import Batches

TEXT = tiny.prose(120)


def plain(*texts, window=64, stride=32):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    sums = [tiny.plain_sliding(model, tokenizer(text).input_ids, window, stride) for text in texts]
    return sum(nll for nll, _ in sums), sum(tokens for _, tokens in sums)


def assert_gives(outcome, nll, tokens):
    assert outcome.exit_code == 0, outcome.stderr
    figures = json.loads(outcome.stdout)
    assert (figures["nll"], figures["tokens"]) == (pytest.approx(nll, rel=1e-5), tokens)


def test_a_file_standard_input_and_typed_text_give_the_plain_figure(ppl_command, model):
    Path("clean.txt").write_bytes(TEXT.encode())
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("wide.txt").write_bytes(TEXT.encode("utf-16"))
    ways = [["clean.txt"], ["windows.txt"], ["wide.txt", "--encoding", "utf-16"], ["--text", TEXT], ["-"], []]
    expected = plain(TEXT, window=48, stride=20)
    for way in ways:
        flags = ["--window", 48, "--stride", 20, "--json"]
        assert_gives(ppl_command("score", model, *way, *flags, input=TEXT), *expected)


@pytest.mark.parametrize(
    ("flags", "documents"),
    [
        (["--text", "a penguin\nthe fridge", "--lines"], ["a penguin", "the fridge"]),
        (["--text", "a penguin", "--text", "the fridge", "--join"], ["a penguin\n\nthe fridge"]),
        (["--text", "a penguin", "--text", "the fridge", "--limit", 1], ["a penguin"]),
        (["rows.csv", "--field", "body"], ["a penguin", "the fridge"]),
    ],
)
def test_input_flags_make_the_documents(ppl_command, model, flags, documents):
    Path("rows.csv").write_text("Stars;Body\n5;a penguin\n1;the fridge\n")
    assert_gives(ppl_command("score", model, *flags, "--json"), *plain(*documents))


def test_a_prompt_field_is_context_only(ppl_command, model):
    Path("rows.jsonl").write_text('{"q": "the cold", "a": " penguin reads"}\n')
    (whole, tokens), (prompt, prompt_tokens) = plain("the cold penguin reads"), plain("the cold")
    outcome = ppl_command("score", model, "rows.jsonl", "--prompt-field", "q", "--field", "a", "--json")
    assert_gives(outcome, whole - prompt, tokens - prompt_tokens)


def test_the_summary_shows_the_figure_its_count_and_its_signature(ppl_command, model):
    nll, tokens = plain(TEXT)
    lines = dict(
        re.split(r"\s{2,}", line) for line in ppl_command("score", model, "--text", TEXT).stdout.splitlines()
    )
    assert float(lines["Perplexity"]) == pytest.approx(math.exp(nll / tokens), rel=1e-4)
    assert lines["Tokens scored"] == f"{tokens} of {tokens + 1}, in 1 document"
    assert lines["Signature"] == ppl.perplexity(model, TEXT).signature


def test_progress_shows_speed_time_left_and_the_running_figure_on_standard_error(ppl_command, model):
    outcome = ppl_command("score", model, "--text", TEXT, "--json", FORCE_COLOR="1")
    assert_gives(outcome, *plain(TEXT))
    assert "tokens/s" in outcome.stderr
    assert "perplexity" in outcome.stderr
    assert ppl_command("score", model, "--text", TEXT, "--no-progress", FORCE_COLOR="1").stderr == ""


def test_show_tokens_prints_markup_and_escapes_as_text(ppl_command, model):
    flags = "--text", "[red]世界[/red] \x1b[2J🐧", "--show-tokens", "--json", "--no-progress"
    outcome = ppl_command("score", model, *flags, FORCE_COLOR="1", TERM="xterm-256color", NO_COLOR=None)
    assert json.loads(outcome.stdout)["documents"] == 1
    assert re.sub(r"\x1b\[[\d;]*m", "", outcome.stderr).splitlines()[0] == r"[red]世界[/red] \x1b[2J🐧"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["missing.txt"], r"missing\.txt"),
        (["evil\x1b[2J.txt"], r"evil.+\[2J\.txt"),
        (["latin.txt"], r"latin\.txt.*--encoding"),
        (["empty.txt"], "nothing to score"),
        (["ids.jsonl"], "999.*vocabulary"),
        (["--text", "a b", "--window", 8, "--stride", 9], r"stride \(9\) is above the window \(8\)"),
        (["--text", "a b", "--window", 65], r"window \(65\) is above the model's context \(64"),
        (["--text", "a b", "--protocol", "gptq", "--stride", 3], "contradicts the gptq protocol"),
        (["--text", "a b", "--protocol", "llama.cpp"], "needs 128 tokens"),
        (["--text", "a b", "--dtype", "int4"], "Unknown --dtype 'int4'"),
        (["--text", "a b", "empty.txt"], "--text is an input of its own"),
        (["--text", "a b", "--field", "body"], "--field is for files"),
        (["--text", "a b", "--save-tokens"], "--out"),
        (["--text", "a b " * 20_000, "--show-tokens"], "at most 50,000 characters"),
        (["empty.txt", "--html", "./empty.txt"], "the page would overwrite it"),
        (["-", "--distributed"], "cannot share standard input"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(ppl_command, model, flags, cause):
    Path("latin.txt").write_bytes("café naïve".encode("latin-1"))
    Path("empty.txt").touch()
    Path("ids.jsonl").write_text("[1, 999]\n")
    outcome = ppl_command("score", model, *flags)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert re.fullmatch(f"Error: .*{cause}.*\n", outcome.stderr)
    assert "\x1b" not in outcome.stderr


@pytest.mark.parametrize("page", ["runs/a/page.html", "runs/page.html"])
def test_the_page_may_lie_in_a_folder_that_out_makes(ppl_command, model, page):
    outcome = ppl_command("score", model, "--text", TEXT, "--out", "runs/a", "--html", page, "--json")
    assert_gives(outcome, *plain(TEXT))
    assert json.loads(outcome.stdout)["signature"] in Path(page).read_text("utf-8")


def test_a_character_that_standard_output_cannot_encode_is_spelled_out(ppl_command, model):
    outcome = ppl_command("score", model, "--text", "a 世", "--show-tokens", charset="cp1252")
    assert outcome.exit_code == 0
    assert r"\u4e16" in outcome.stdout


def test_the_summary_does_not_blame_a_long_text_for_the_lack_of_an_interval(capsys):
    summary.show(ppl.from_probabilities([0.5] * 5000 + [0]), as_json=False)
    assert "none; a token has probability 0" in capsys.readouterr().out


def test_an_unknown_model_gets_one_message(ppl_command):
    outcome = ppl_command("score", "./no/such/model", "--text", "a b")
    assert outcome.exit_code == 2
    assert re.fullmatch(r"Error: .*no/such/model.*\n", outcome.stderr)


@pytest.mark.parametrize("words", ["X --text ab", "MODEL X", "MODEL --text ab --out X"])
def test_a_name_too_long_for_the_file_system_gets_one_message(ppl_command, model, words):
    outcome = ppl_command("score", *({"X": "x" * 300, "MODEL": model}.get(it, it) for it in words.split()))
    assert outcome.exit_code == 2
    assert re.fullmatch(r"Error: .*too long.*\n", outcome.stderr)


def test_ctrl_c_says_how_to_resume_and_that_works(ppl_command, model):
    def interrupt(batches):
        if batches == 2:
            raise KeyboardInterrupt

    command = "score", model, "--text", TEXT, "--batch-tokens", 64, "--out", "run", "--json"
    with Batches(interrupt, loads=1):
        outcome = ppl_command(*command)
    assert (outcome.exit_code, outcome.stdout) == (130, "")
    assert 'saved in "run": run the same command again' in outcome.stderr
    assert_gives(ppl_command(*command), *plain(TEXT))


def test_help_imports_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "ppl", "score", "--help"]
    done = subprocess.run(command, env=processes.environment(), capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--window" in done.stdout
    assert imported & {"ppl.cli", "torch", "transformers"} == {"ppl.cli"}
