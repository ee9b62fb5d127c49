"""`ppl leaderboard` and `--save-reference`, as a user types them."""

import csv
import io
import json
import math
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests import tiny
from tests.analysis.reference import TEXTS, noisy, plain

# A formula, a cell's end, a link, a tag, emphasis, rich's markup and an escape code.
NAME = "=1+1|[x](y) <b>*a* _b_ `c` [red]&amp;\x1b[2J"
SHOWN = NAME.replace("\x1b", r"\x1b")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    for name, noise in (("base", 0), ("ft/checkpoint-1000", 0.3), ("ft/checkpoint-200", 0.01), (NAME, 0.1)):
        noisy(noise).save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)
    (folder / "rows.json").write_text(json.dumps(TEXTS))
    return folder


@pytest.fixture
def run(ppl_command, work, monkeypatch):
    monkeypatch.chdir(work)
    return ppl_command


@pytest.fixture
def rank(run):
    """All the tests share one folder, so each model is scored once."""
    return lambda *more: run("leaderboard", "base", "ft/*", NAME, *more, "-i", "rows.json", "--out", "board")


@pytest.fixture(scope="module")
def expected():
    return plain(tiny.model(), noisy(0.1), tiny.tokenizer()(TEXTS).input_ids)


def test_json_has_the_comparisons_in_the_order_given_and_the_rows_by_rank(rank, expected):
    done = rank("--json")
    figures = json.loads(done.stdout)
    assert [each["other"]["model"] for each in figures["comparisons"]] == [
        "ft/checkpoint-200",
        "ft/checkpoint-1000",
        NAME,
    ]
    assert figures["comparisons"][2]["kl"] == pytest.approx(float(expected.kl.mean()), rel=1e-4)
    perplexities = [row["perplexity"] for row in figures["rows"]]
    assert (done.exit_code, len(perplexities), perplexities) == (0, 4, sorted(perplexities))


def test_the_terminal_has_the_figures_and_the_name_as_text(rank, expected):
    printed = rank().stdout
    # A model with random weights is also named in a warning.
    lines = [line for line in printed.splitlines() if line.lstrip("0123456789 ").startswith(SHOWN + "  ")]
    ranking, divergence, _ = (line.partition(SHOWN)[2].split() for line in lines)
    assert float(ranking[6]) == pytest.approx(math.exp((expected.nll - expected.base_nll).mean()), abs=1e-4)
    assert float(divergence[0]) == pytest.approx(float(expected.kl.mean()), rel=5e-3)
    assert divergence[8] == f"{expected.agrees.double().mean():.2%}"
    assert "\x1b" not in printed


def test_csv_has_no_formula(rank, expected):
    rows = {row["model"]: row for row in csv.DictReader(io.StringIO(rank("--csv").stdout))}
    row = rows["'" + SHOWN]
    changes = (-expected.nll).exp() - (-expected.base_nll).exp()
    assert float(row["delta_p_mean"]) == pytest.approx(float(changes.mean()), rel=1e-3)
    assert float(row["kl_low"]) < expected.kl.mean() < float(row["kl_high"]) < float(row["kl_p100"])
    assert (len(rows), rows["base"]["is_base"], rows["base"]["kl"]) == (4, "True", "")


def test_markdown_renders_the_name_as_text(rank):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(rank("--markdown").stdout)
    cells = [
        [(part.type, part.content) for part in each.children] for each in tokens if each.type == "inline"
    ]
    assert cells.count([("text", SHOWN)]) == 3
    assert [each.type for each in tokens].count("tr_open") == 5 + 4 + 4


def test_the_status_tells_of_a_failure_or_an_excess_after_the_table(rank, expected):
    failed = rank("./none")
    assert (failed.exit_code, "./none failed: Cannot load" in failed.stdout) == (2, True)
    above = rank("--max-kl", 1.01 * float(expected.kl.mean()))
    assert (above.exit_code, above.stderr.count("Above"), "checkpoint-1000 has" in above.stderr) == (
        3,
        1,
        True,
    )
    assert "Ranking" in above.stdout
    assert rank("--max-kl", 100, "--max-ratio", 1e9).exit_code == 0


def test_the_folder_alone_prints_the_board_in_every_form_and_is_left_as_it_was(rank, run, work, monkeypatch):
    forms = [[], ["--json"], ["--csv"], ["--markdown"]]
    printed = [rank(*form).stdout for form in forms]
    before = {path: path.stat().st_mtime_ns for path in work.rglob("*")}
    monkeypatch.chdir(work / "ft")
    assert [run("leaderboard", "../board", *form).stdout for form in forms] == printed
    assert {path: path.stat().st_mtime_ns for path in work.rglob("*")} == before
    assert "Mean KL by tokens of context" in run("leaderboard", "../board", "--by-position").stdout
    assert "--window does not apply" in run("leaderboard", "../board", "--window", 8).stderr


def test_a_gate_judges_only_the_models_that_are_named(rank, run, expected):
    rank()
    limit = "--max-kl", 1.01 * float(expected.kl.mean())
    done = run("leaderboard", "board", NAME, "-i", "rows.json", *limit)
    assert (done.exit_code, "ft/checkpoint-1000" in done.stdout) == (0, True)
    assert run("leaderboard", "board", *limit).exit_code == 3


def test_a_model_that_is_added_gets_the_boards_groups_and_other_ids_cost_no_row_its_own(run, tmp_path):
    text, out = tmp_path / "rows.json", tmp_path / "board"
    text.write_text(json.dumps([{"text": TEXTS[at], "lang": "ab"[at % 2], "n": at + 7} for at in range(6)]))
    run(
        "leaderboard",
        "base",
        "ft/checkpoint-200",
        "-i",
        text,
        "--group-by",
        "lang",
        "--id-field",
        "n",
        "--out",
        out,
    )
    run("leaderboard", out, "ft/checkpoint-1000", "-i", text)
    rows = csv.DictReader(io.StringIO(run("leaderboard", out, "--csv").stdout))
    assert {row["model"]: row["step"] for row in rows if row["group"] == "b"} == {
        "base": "",
        "ft/checkpoint-200": "200",
        "ft/checkpoint-1000": "1000",
    }


def test_a_reference_says_its_size_and_takes_the_text_under_another_name(run, tmp_path):
    for name in ("first.txt", "second.txt"):
        (tmp_path / name).write_text(TEXTS[8], "utf-8")
    saved = run(
        "score",
        "base",
        tmp_path / "first.txt",
        "--out",
        tmp_path / "ref",
        "--save-reference",
        "--no-progress",
    )
    assert "The reference takes" in saved.stderr
    expected = plain(tiny.model(), noisy(0.1), tiny.tokenizer()([TEXTS[8]]).input_ids)
    for text, piped in ([tmp_path / "second.txt"], None), ([], TEXTS[8]):
        done = run("compare", tmp_path / "ref", NAME, *text, "--json", input=piped)
        assert json.loads(done.stdout)["kl"] == pytest.approx(float(expected.kl.mean()), rel=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "compare base ft/checkpoint-200 ft/checkpoint-1000 rows.json",
            "ppl leaderboard BASE MODEL... -i FILE",
        ),
        ("score base q4.gguf rows.json", "ppl leaderboard"),
        ("leaderboard base ft/checkpoint-200 rows.json", "give it as: -i rows.json"),
        ("leaderboard base -i rows.json", "at least one model"),
        ("leaderboard base ft/* -i rows.json --csv --json", "Give one of them"),
        ("leaderboard base ft/* -i rows.json --html none/page.html --out new", "page cannot be written"),
        ("leaderboard ft", "holds no saved leaderboard"),
        ("leaderboard base ft/* -i rows.json --rank-by size", "Choose one of kl, perplexity"),
        ("leaderboard base ft/* -i rows.json --no-kl --max-kl 1", "Use --max-ratio"),
        ("leaderboard base -i rows.json --noise-floor --dtype bf16 --out new", "in bfloat16 already"),
        ("score base rows.json --save-reference", "Give one with --out"),
    ],
)
def test_a_slip_is_refused_at_once_with_its_remedy(run, words, message):
    done = run(*words.split())
    assert (done.exit_code, done.stdout, Path("new").exists()) == (2, "", False)
    assert message in done.stderr
