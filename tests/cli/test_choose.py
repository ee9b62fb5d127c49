"""`ppl choose` on files as people save them."""

import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import ppl
from tests import chats, tiny
from tests.chats import assistant, user

ROWS = [
    {"id": f"q{at}", "Question": tiny.prose(4, at), "good": f" {tiny.prose(2, at + 9)}", "bad": " cold, warm"}
    | {"key": "AB"[at % 2], "topic": "xy"[at > 1]}
    for at in range(5)
]
FIELDS = ["--prompt-field", "question", "--answer-field", "key"]


@pytest.fixture(scope="module")
def expected(model):
    pairs = [(row["Question"], row[name]) for row in ROWS for name in ("good", "bad")]
    return pytest.approx([score.logprob for score in ppl.Scorer(model).completions(pairs)], abs=1e-4)


def logprobs(items):
    return [logprob for item in items for logprob in item["logprobs"]]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
@pytest.mark.parametrize("choices", ["good,bad", "options"])
def test_every_format_gives_the_same_items(ppl_command, model, expected, name, choices):
    table = pd.DataFrame([row | {"options": [row["good"], row["bad"]]} for row in ROWS])
    table.to_json("rows.jsonl", orient="records", lines=True)
    table.to_csv("rows.csv", sep=";")
    table.to_parquet("rows.parquet")
    done = ppl_command("choose", model, name, "--choices", choices, *FIELDS, "--json")
    items = json.loads(done.stdout)["items"]
    assert (logprobs(items), [item["answer"] for item in items], done.stderr) == (
        expected,
        [0, 1, 0, 1, 0],
        "",
    )


def test_a_bad_row_is_named_or_skipped_whole_and_the_items_are_written(ppl_command, model, expected):
    rows = [*ROWS[:2], ROWS[0] | {"bad": ""}, *ROWS[2:]]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["choose", model, "rows.jsonl", "--choices", "good,bad", *FIELDS, "-o", "items.jsonl"]
    refused = ppl_command(*command)
    assert (refused.exit_code, Path("items.jsonl").exists()) == (2, False)
    assert "rows.jsonl, line 3: choice 1 is empty" in refused.stderr

    done = ppl_command(*command, "--skip-bad-rows", "--id-field", "id", "--group-by", "topic")
    items = [json.loads(line) for line in Path("items.jsonl").read_text().splitlines()]
    assert logprobs(items) == expected
    assert [(item["index"], item["id"]) for item in items] == list(
        zip([0, 1, 3, 4, 5], [f"q{n}" for n in range(5)], strict=True)
    )
    right = [item["logprobs"][item["answer"]] == max(item["logprobs"]) for item in items]
    lines = [line.split() for line in done.stdout.splitlines()]
    assert lines[0][:2] == ["Accuracy", f"{sum(right) / 5:.2%}"]
    assert (lines[-1][0], *lines[-1][-2:]) == (f"{sum(right[2:]) / 3:.2%}", "3", "y")


def test_the_flags_that_a_refusal_prints_read_the_rows(ppl_command, model):
    row = {"id": "q1", "task": "the cold river", "alt_a": " is", "alt_b": " was", "solution": "b"}
    Path("a.jsonl").write_text(json.dumps(row))
    refused = ppl_command("choose", model, "a.jsonl")
    done = ppl_command("choose", model, "a.jsonl", *shlex.split(refused.stderr.partition("perhaps as:")[2]))
    assert "prompt: task; choices: alt_a, alt_b; answer: solution; answer format: letters" in done.stdout


def test_a_reference_is_named_and_its_scores_are_written(ppl_command, model):
    Path("a.jsonl").write_text(json.dumps({"prompt": "the", "chosen": " cold", "rejected": " river"}))
    for _ in range(2):
        done = ppl_command("choose", model, "a.jsonl", "--reference", model, "-o", "items.jsonl")
        assert ("counted as wrong" in done.stdout, f"Reference         {model}" in done.stdout) == (
            True,
            True,
        )
    item = json.loads(Path("items.jsonl").read_text())
    assert (item["logprobs"], item["picked"]) == (item["reference_logprobs"], 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--choices", "good,worse"], 'no field "worse"'),
        (["--choices", "good,bad", "--field", "good"], "--field"),
        (["--choices", "good,bad", "--join"], "--join"),
        (["--choices", "good,bad", *FIELDS, "-o", "rows.jsonl"], "among the inputs"),
        (["--choices", "good,bad", *FIELDS, "-o", "nowhere/items.jsonl"], "cannot be written"),
    ],
)
def test_a_slip_is_refused_before_a_model_is_loaded(ppl_command, arguments, cause):
    Path("rows.jsonl").write_text(json.dumps(ROWS[0]))
    done = ppl_command("choose", "no-such-model", "rows.jsonl", *arguments)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


AWKWARD = ["it's", "a \"b\" 'c' \\", "} {", "array([1], dtype=object)", "two\nlines " * 9]


@pytest.mark.parametrize(
    ("row", "choices"),
    [
        ({"choices": AWKWARD}, "choices"),
        ({"choices": {"text": AWKWARD, "label": list("12345")}, "answer": "2"}, "choices"),
        ({"prompt": [user("hi")], "a": [assistant(AWKWARD[1])], "b": [assistant("no")]}, "a,b"),
        ({"a": [user(AWKWARD[4]), assistant(AWKWARD[2])], "b": [user(AWKWARD[4]), assistant("no")]}, "a,b"),
    ],
)
def test_lists_and_chats_in_a_csv_are_read_as_pandas_and_numpy_wrote_them(tmp_path, row, choices):
    scorer, table = chats.scorer_with(), pd.DataFrame([row])
    table.to_csv(tmp_path / "lists.csv")
    table.to_parquet(tmp_path / "rows.parquet")
    # From Arrow, pandas gets NumPy's arrays. `Dataset.to_csv` goes the same way.
    pd.read_parquet(tmp_path / "rows.parquet").to_csv(tmp_path / "arrays.csv")
    clean, *others = (
        scorer.choose(ppl.read(tmp_path / name, choices=choices)).items
        for name in ("rows.parquet", "lists.csv", "arrays.csv")
    )
    assert others == [clean, clean]
