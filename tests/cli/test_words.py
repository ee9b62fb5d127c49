"""`ppl words`, as a user types it."""

import json
import math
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
