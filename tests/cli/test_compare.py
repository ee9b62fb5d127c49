"""`ppl compare`, as a user types it."""

import json
import math
from pathlib import Path

import pytest

from tests import tiny
from tests.analysis.reference import TEXTS, blunt, plain


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    blunt().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected():
    return plain(tiny.model(), blunt(), tiny.tokenizer()(TEXTS).input_ids)


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([{"text": text, "name": f"[b]\x1b[2J{at}"} for at, text in enumerate(TEXTS)]))
    return path


def test_two_models_and_their_saved_runs_give_the_plain_ratio(ppl_command, model, other, rows, expected):
    live = json.loads(ppl_command("compare", model, other, rows, "--json", "--out", "both").stdout)
    saved = json.loads(
        ppl_command("compare", "both/base", "both/other", "--json", "--html", "page.html").stdout
    )
    for figures in (live, saved):
        assert figures["ratio"] == pytest.approx(
            math.exp((expected.nll - expected.base_nll).mean()), rel=1e-5
        )
        assert figures["winner"] == "other"
    assert (live["kl"], saved["kl"]) == (pytest.approx(float(expected.kl.mean()), rel=1e-5), None)
    assert "The other model wins" in Path("page.html").read_text()

    refused = ppl_command("compare", "both/base", "both/other", "--window", 8)
    assert refused.exit_code == 2
    assert "--window does not apply to saved runs" in refused.stderr


def test_the_summary_gives_a_verdict_and_keeps_ids_as_text(ppl_command, model, other, rows, expected):
    printed = ppl_command("compare", model, other, rows, "--id-field", "name").stdout
    assert "The other model wins" in printed.splitlines()[0]
    assert f"{expected.kl.mean():.4g} nats" in printed
    assert r'"[b]\u001b[2J' in printed
    assert "\x1b" not in printed
    assert f"the perplexity of {other} is" in printed.splitlines()[0]
    assert f"Not scored      {len(TEXTS)} tokens, each document's first" in printed
    gaps = (expected.nll - expected.base_nll).sort().values
    assert f"These 5 make {100 * gaps[:5].sum() / gaps.sum():.3g}" in printed
    assert f"({rows}, line 1, item " in printed


def test_a_long_label_does_not_run_into_its_figure(ppl_command, model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('"the river"\n{oops\n')
    assert (
        "Bad rows skipped 1\n" in ppl_command("compare", model, model, "rows.jsonl", "--skip-bad-rows").stdout
    )


@pytest.mark.parametrize(
    ("flag", "times", "status"), [("--max-kl", 0.99, 3), ("--max-ratio", 0.99, 3), ("both", 1.01, 0)]
)
def test_a_gate_fails_only_above_its_limit_and_the_result_is_still_printed(
    ppl_command, model, other, rows, expected, flag, times, status
):
    figures = {"--max-kl": expected.kl.mean(), "--max-ratio": (expected.nll - expected.base_nll).mean().exp()}
    limits = [f"{name}={times * figure}" for name, figure in figures.items() if flag in (name, "both")]
    done = ppl_command("compare", model, other, rows, "--json", *limits)
    assert (done.exit_code, f"Above {flag}" in done.stderr) == (status, bool(status))
    assert json.loads(done.stdout)["winner"] == "other"


def test_a_limit_that_cannot_be_checked_is_an_error_and_no_pass(ppl_command, model, tmp_path):
    other = tiny.save(tmp_path / "small", vocab_size=300)
    done = ppl_command("compare", model, other, "--text", TEXTS[0], "--max-kl", 100)
    assert (done.exit_code, "--max-kl cannot be checked" in done.stderr) == (2, True)
    done = ppl_command("compare", model, other, "--text", TEXTS[0], "--max-ratio", "nan")
    assert (done.exit_code, done.stdout) == (2, "")
