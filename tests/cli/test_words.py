"""`ppl words`, as a user types it."""

import json
import math
import re
from pathlib import Path

import pandas as pd
import pytest

from tests import tiny

ROWS = {"=1+1": 'the "cold", river', "b\tc\rd": "=cmd() -a '=b 's", "none": "", "d": "café 🐧"}
WORDS = [(id, word) for id, text in ROWS.items() for word in text.split()]


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "data" / "rows.jsonl"
    path.parent.mkdir()
    path.write_text("".join(json.dumps({"text": text, "name": id}) + "\n" for id, text in ROWS.items()))
    return path


@pytest.mark.parametrize("name", ["words.tsv", "words.CSV", "words.parquet"])
def test_each_format_holds_the_words_and_no_formula(ppl_command, model, rows, name):
    outcome = ppl_command("words", model, rows, "--id-field", "name", "-o", name)
    assert (outcome.exit_code, outcome.stdout) == (0, "")
    if name.endswith("parquet"):
        table = pd.read_parquet(name)
    else:
        table = pd.read_csv(name, sep="\t" if name.endswith("tsv") else ",", keep_default_na=False)
        for column in ("id", "word"):
            assert not table[column].str.match("[=+@-]").any()
            table[column] = table[column].str.replace(r"^'('*[=+\-@\t\r])", r"\1", regex=True)
    assert list(table) == ["document", "id", "word", "start", "end", "logprob", "bits", "tokens"]
    assert list(zip(table.id, table.word, strict=True)) == WORDS
    assert [ROWS[row.id][row.start : row.end] for row in table.itertuples()] == list(table.word)
    nll = [
        tiny.plain_nll(tiny.model(), [0, *tiny.tokenizer().encode(text)]).sum()
        for text in ROWS.values()
        if text
    ]
    assert dict(table.groupby("document").bits.sum() * math.log(2)) == pytest.approx(
        dict(zip((0, 1, 3), map(float, nll), strict=True)), rel=1e-5
    )


def test_without_a_file_the_table_is_printed(ppl_command, model):
    lines = ppl_command("words", model, "--text", "cold river").stdout.splitlines()
    assert [line.split("\t")[:5] for line in lines[1:]] == [
        ["0", "", "cold", "0", "4"],
        ["0", "", "river", "5", "10"],
    ]


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("data/rows.jsonl", "words.xlsx", "ends in .tsv, .csv or .parquet"),
        ("data/rows.jsonl", "missing/words.tsv", "cannot be written"),
        ("data/old.tsv", "data/old.tsv", "among the inputs"),
        ("data", "data/old.tsv", "among the inputs"),
        ("data/*.tsv", "data/old.tsv", "among the inputs"),
    ],
)
def test_a_bad_output_is_refused_before_the_model_loads(ppl_command, rows, source, output, message):
    Path("data/old.tsv").write_text("text\nold\n")
    outcome = ppl_command("words", "./no-model", source, "-o", output)
    assert (outcome.exit_code, message in outcome.stderr) == (2, True)
    assert Path("data/old.tsv").read_text() == "text\nold\n"


def test_a_bad_row_leaves_the_old_table(ppl_command, model, rows):
    rows.write_text(rows.read_text() * 40 + "{oops\n")
    old = "document\tid\tword\tstart\tend\tlogprob\tbits\ttokens\n"
    Path("words.tsv").write_text(old)
    assert "line 161" in ppl_command("words", model, rows, "-o", "words.tsv").stderr
    assert {path.name: path.is_dir() or path.read_text() for path in Path().iterdir()} == {
        "data": True,
        "words.tsv": old,
    }


def test_groups_are_refused_and_not_ignored(ppl_command, rows):
    outcome = ppl_command("words", "./no-model", rows, "--group-by", "file")
    assert (outcome.exit_code, "Leave out --group-by" in outcome.stderr) == (2, True)


STORIES = pd.DataFrame(
    {
        "story": [1, 1, 1, 1, 2, 1],
        "Word": ["the", "cold river", "", "null", "café", "stone"],
        "rt": [-0.123456789012, 2.0, 3.0, 4.0, 5.0, 6.0],
        "bits": list("abcdef"),
    }
)


@pytest.mark.parametrize(
    ("source", "name"), [("a.csv", "b.parquet"), ("a.parquet", "b.csv"), ("a.csv", "b.csv")]
)
def test_a_table_of_words_comes_back_row_for_row(ppl_command, model, source, name):
    getattr(STORIES, f"to_{source[2:]}")(source, index=False)
    # The second run replaces the table of the first.
    for _ in range(2):
        assert ppl_command("words", model, source, "--join-by", "story", "-o", name).exit_code == 0
    table = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, keep_default_na=False)
    assert list(table) == [*STORIES, "logprob_2", "bits_2", "tokens_2"]
    assert table[list(STORIES)].astype(str).equals(STORIES.astype(str))

    def loss(text):
        return float(tiny.plain_nll(tiny.model(), [0, *tiny.tokenizer().encode(text)]).sum())

    first, second, third = map(loss, ["the", "the cold river", "the cold river null"])
    expected = [first, second - first, math.nan, third - second, loss("café"), loss("stone")]
    assert list(-pd.to_numeric(table.logprob_2)) == pytest.approx(expected, rel=1e-4, nan_ok=True)


def test_rows_that_share_a_token_get_no_surprisal(ppl_command, model):
    assert len(tiny.tokenizer().encode("he")) == 1
    Path("a.csv").write_text("word,story\nh,1\ne,1\n!,1\n")
    done = ppl_command("words", model, "a.csv", "--join-by", "story", "--separator", "")
    assert [bool(line.split("\t")[2]) for line in done.stdout.splitlines()[1:]] == [False, False, True]
    assert "no surprisal of their own: 2" in done.stderr


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("the,1\nriver,1\n", ["--field", "word"], "--join-by.*--lines"),
        ("the,1\nriver,1\n", [], "--join-by.*--lines"),
        ("the,1\n" * 20 + "New York,1\n", ["--field", "word"], "--join-by.*--lines"),
        ("the,1\ncold,1\nriver,1\n" * 2, ["--join-by", "story"], "one sequence repeated"),
        ("the,1\nriver,\n", ["--join-by", "story"], "line 3: it has no value"),
        ("the,1\n" * 30 + "river,1\n" * 30, ["--join-by", "story"], "reading order"),
        ("the,1\n", ["--join-by", "story", "--skip-bad-rows"], "Leave it out"),
    ],
)
def test_words_are_not_scored_out_of_their_context(ppl_command, rows, flags, message):
    Path("a.csv").write_text("word,story\n" + rows)
    done = ppl_command("words", "./no-model", "a.csv", *flags)
    assert (done.exit_code, bool(re.search(message, done.stderr, re.DOTALL))) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("parts", "is_refused"),
    [
        (["the cold river ran north", "the river ran north", "the cold river ran"], True),
        (["let it be", "let it be", "said the river"], False),
        (["the cold river ran north", "the cold stone ran north"], False),
    ],
)
def test_copies_with_missing_words_are_refused_and_a_refrain_is_not(ppl_command, model, parts, is_refused):
    rows = (f"{word},1,{at}\n" for at, part in enumerate(parts) for word in part.split())
    Path("a.csv").write_text("word,story,part\n" + "".join(rows))
    done = ppl_command("words", model, "a.csv", "--join-by", "story")
    assert (done.exit_code, "repeated" in done.stderr) == (2 * is_refused, is_refused)


def test_a_table_from_a_pipe_loses_no_row_to_the_check(ppl_command, model):
    done = ppl_command("words", model, "--format", "csv", input="text\nthe\ncold river\nstone\n")
    assert [line.split("\t")[2] for line in done.stdout.splitlines()[1:]] == ["the", "cold", "river", "stone"]
