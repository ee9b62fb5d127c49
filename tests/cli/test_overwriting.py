"""An output replaces only what is empty, or an earlier output of its kind."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import ppl
from tests import tiny
from tests.storage.corpus import Batches, contents, interrupted

# A refusal must come first, or the message would be about this model.
ABSENT = "./no-model"
ROW = json.dumps({"text": "the river", "prompt": "the river", "choices": [" cold", " warm"]}) + "\n"
# As version 0.2.0 wrote them.
WORDS = "document\tid\tword\tstart\tend\tlogprob\tbits\ttokens\n0\t\told\t0\t3\t-1.5\t2.164\t1\n"
ITEM = {"index": 0, "id": None, "answer": 0, "picked": 0, "picked_per_byte": 0, "margin": 1.0}
ITEM |= {"logprobs": [-1.0, -2.0], "bytes": [3, 3]}
PAGE = '<!doctype html>\n<html lang="en">\n<footer class="note">Made by fused-ppl 0.2.0</footer>\n</html>'


@pytest.fixture(autouse=True)
def beside_rows(ppl_command):
    Path("rows.jsonl").write_text(ROW)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet" and "\t" in text:
        header, row = (line.split("\t") for line in text.splitlines())
        pd.DataFrame([row], columns=header).to_parquet(path, index=False)
    else:
        path.write_text(text)


@pytest.fixture
def assert_refused(ppl_command):
    def check(words, cause):
        before = contents(Path()), set(Path().rglob("*"))
        done = ppl_command(*words.split())
        assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
        assert (contents(Path()), set(Path().rglob("*"))) == before

    return check


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("words M rows.jsonl -o a.tsv", WORDS.replace("tokens", "tokens\treading time")),
        ("words M rows.jsonl -o a.parquet", "text\tword\nthe river\triver"),
        ("words M rows.jsonl -o a.parquet", "PAR1 and no more"),
        ("choose M rows.jsonl -o a.jsonl", ROW),
        ("choose M rows.jsonl -o a.jsonl", json.dumps(ITEM | {"question": "mine"})),
        ("choose M rows.jsonl -o a.jsonl", "not JSON"),
        ("score M rows.jsonl --html a.html", "<!doctype html>\n<p>Made by me, with fused-ppl</p>"),
        ("compare M M rows.jsonl --html a.html", WORDS),
        ("leaderboard M M -i rows.jsonl --html a.html", "mine"),
    ],
)
def test_someone_elses_file_is_refused(assert_refused, words, text):
    write(words.split()[-1], text)
    assert_refused(words.replace("M", ABSENT), "no earlier output")


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("words -o a.tsv", WORDS),
        ("words -o a.csv", WORDS.replace("\t", ",")),
        ("words -o a.parquet", WORDS),
        ("words -o a.parquet", ""),
        ("choose -o a.jsonl", json.dumps(ITEM)),
        ("score --html a.html", PAGE),
    ],
)
def test_an_earlier_output_is_replaced_and_so_is_the_new_one(ppl_command, model, words, text):
    verb, flag, name = words.split()
    write(name, text)
    for row in (ROW, ROW * 2):
        Path("rows.jsonl").write_text(row)
        before = Path(name).read_bytes()
        done = ppl_command(verb, model, "rows.jsonl", flag, name)
        assert (done.exit_code, Path(name).read_bytes() != before) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("data/a.tsv", "data/a.tsv"),
        ("data/a.tsv --limit 1", "data/../data/a.tsv"),
        ("file://HERE/data/a.tsv", "data/a.tsv"),
        ("soft.tsv", "data/a.tsv"),
        ("data", "soft.tsv"),
        ("data", "hard.tsv"),
        ("--dataset data", "data/a.tsv"),
        ("--dataset tables", "tables/a.parquet"),
    ],
)
def test_an_input_is_not_replaced_though_it_is_an_earlier_output(assert_refused, source, name):
    write("data/a.tsv", WORDS)
    write("tables/a.parquet", WORDS)
    Path("soft.tsv").symlink_to("data/a.tsv")
    Path("hard.tsv").hardlink_to("data/a.tsv")
    source = source.replace("HERE", os.getcwd())  # noqa: PTH109
    assert_refused(f"words {ABSENT} {source} --field word -o {name}", "among the inputs")


def test_an_empty_result_replaces_nothing(ppl_command, assert_refused, model):
    write("empty.txt", "")
    write("a.tsv", WORDS)
    write("a.html", PAGE)
    assert_refused(f"words {model} empty.txt -o a.tsv", "left as it was")
    assert_refused(f"leaderboard {model} {ABSENT} -i rows.jsonl --html a.html", "left as it was")
    # A loop over shards, of which one is empty, can be run twice.
    assert [ppl_command("words", model, "empty.txt", "-o", "new.tsv").exit_code for _ in "12"] == [0, 0]
    assert Path("new.tsv").read_text() == WORDS.splitlines(keepends=True)[0]


def test_a_file_that_appears_during_the_run_is_kept(ppl_command, model):
    with Batches(lambda done: done == 0 and write("a.html", "mine"), loads=1):
        done = ppl_command("score", model, "rows.jsonl", "--html", "a.html")
    assert (done.exit_code, "Perplexity" in done.stdout, Path("a.html").read_text()) == (2, True, "mine")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("leaderboard M M -i", "base/config.json"),
        ("leaderboard M M -i", "base-every-byte/notes.txt"),
        ("leaderboard M M -i", "models/q8.gguf"),
        ("compare M M", "base/config.json"),
        ("compare M M", "other/.git/HEAD"),
        ("score M", "parts/00000001/notes.txt"),
        ("score M", "documents.parquet"),
        ("score M --save-reference", "reference/notes.txt"),
    ],
)
def test_someone_elses_subfolder_is_refused(assert_refused, words, name):
    write(name, "mine")
    assert_refused(f"{words.replace('M', ABSENT)} rows.jsonl --out .", "no earlier output")


def test_a_run_does_not_own_what_was_put_in_its_folder_later(assert_refused, model):
    interrupted(lambda: ppl.compare(model, model, "the river", out="pair"), 0, loads=2)
    ppl.perplexity(model, "cold stone", out="pair/base")
    assert_refused(f"compare {ABSENT} {ABSENT} rows.jsonl --out pair", "no earlier output")
    assert_refused(f"leaderboard {ABSENT} {ABSENT} -i rows.jsonl --out pair", "no earlier output")
    write("pair/base/parts/chapter.txt", "mine")
    assert_refused(f"score {ABSENT} rows.jsonl --out pair/base", "no earlier output")


def test_empty_subfolders_and_other_files_are_no_obstacle(ppl_command, model):
    for name in ("base", "models"):
        Path(name).mkdir()
    for _ in range(2):
        assert ppl_command("leaderboard", model, model, "-i", "rows.jsonl", "--out", ".").exit_code == 0
        write("models/notes.txt", "mine")


def test_a_run_writes_over_neither_its_input_nor_itself(assert_refused, model):
    ppl.perplexity(model, "the river", out="run", save_tokens=True)
    Path("run/result.json").unlink()
    assert_refused(f"score {ABSENT} run/tokens.parquet --out run", "among the inputs")
    assert_refused(f"score {ABSENT} rows.jsonl --out run --html run/result.json", "for itself")
    assert_refused(f"score {ABSENT} rows.jsonl --out new --html new", "for itself")


def test_a_new_folder_is_not_named_like_a_file_but_an_old_one_opens(ppl_command, assert_refused, model):
    for name in ("scores.jsonl", "scores.csv.gz"):
        assert_refused(f"score {ABSENT} rows.jsonl --out {name}", "looks like a file")
    assert ppl_command("score", model, "rows.jsonl", "--out", "wiki.txt.tiny").exit_code == 0
    Path("wiki.txt.tiny").rename("scores.jsonl")
    assert ppl_command("score", model, "rows.jsonl", "--out", "scores.jsonl").exit_code == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda *texts, **outputs: ppl.perplexity(ABSENT, *texts, **outputs),
        lambda *texts, **outputs: ppl.compare(ABSENT, ABSENT, *texts, **outputs),
        lambda *texts, **outputs: ppl.leaderboard([ABSENT, ABSENT], *texts, **outputs),
    ],
)
def test_python_has_the_same_rule(call):
    write("a.html", PAGE)
    for name in ("run/result.json", "run/base/config.json"):
        write(name, "mine")
    with pytest.raises(ppl.PplError, match=r"among the inputs.*`html`"):
        call(ppl.read("a.html"), html="a.html")
    with pytest.raises(ppl.PplError, match=r"no earlier output.*`out`"):
        call("the river", out="run")


def test_a_tilde_is_the_home_folder_in_every_path(ppl_command, model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("home/data/rows.jsonl", ROW)
    write("home/chat.jinja", "{{ messages }}")
    shutil.copytree(model, "home/model")
    for words in (
        "score ~/model ~/data --out ~/data/a --html ~/data/a/page.html --chat-template ~/chat.jinja",
        "score ~/model ~/data --out ~/data/a",
        "score ~/model ~/data/rows.jsonl --out ~/b --save-reference",
        "compare ~/data/a ~/b --html ~/pair.html",
        "compare ~/b ~/model ~/data/rows.jsonl --out ~/pair",
        "leaderboard ~/b ~/model -i ~/data/rows.jsonl --out ~/board",
        "choose ~/model ~/data/rows.jsonl -o ~/items.jsonl",
        "words ~/model --dataset ~/set -o ~/words.tsv",
    ):
        write("home/set/rows.jsonl", ROW)
        done = ppl_command(*words.split())
        assert done.exit_code == 0, done.stderr
    ppl.perplexity(tiny.model(), [[5, 6]], out="~/ids")
    assert {path.name for path in Path().iterdir()} == {"home", "rows.jsonl"}
    assert {"b", "pair.html", "pair", "board", "items.jsonl", "words.tsv", "ids"} < set(os.listdir("home"))  # noqa: PTH208
