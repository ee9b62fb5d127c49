"""Folders as each released format wrote them still open. make_fixtures.py wrote them; never write them again."""

import json
import math
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ppl
from tests import tiny
from tests.storage import make_fixtures
from tests.storage.corpus import watched

ROWS = json.loads((make_fixtures.INPUTS / "rows.json").read_bytes())


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_complete_run_is_read_back_and_an_unfinished_one_resumes(stored):
    model, tokenizer = make_fixtures.model_and_tokenizer()
    documents = tokenizer(ROWS).input_ids
    nll, tokens = map(sum, zip(*(tiny.plain_sliding(model, ids, 64, 32) for ids in documents), strict=True))
    scorer, rows = ppl.Scorer(make_fixtures.INPUTS / "model"), make_fixtures.INPUTS / "rows.json"

    complete, scored = watched(scorer.score, ppl.read(rows), out=stored / "complete")
    assert scored == 0
    resumed, scored = watched(scorer.score, ppl.read(rows), out=stored / "unfinished")
    assert 0 < scored < tokens
    for result in (complete, resumed):
        assert (result.nll, result.tokens) == (pytest.approx(nll, rel=1e-6), tokens)
    assert ppl.compare_runs(stored / "complete", stored / "unfinished").ratio == pytest.approx(1)


def assert_holds(found, released, tolerance=1e-4):
    """Every key and value that the release wrote. Later ones may add keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(found[key], value, tolerance)
    elif isinstance(released, list):
        for pair in zip(found, released, strict=True):
            assert_holds(*pair, tolerance)
    elif isinstance(released, float):
        assert math.isclose(found, released, rel_tol=tolerance, abs_tol=tolerance)
    else:
        assert found == released


@pytest.mark.parametrize("name", [name for name in make_fixtures.RUNS if name])
def test_a_run_that_is_resumed_or_made_afresh_ends_as_the_release_ended_it(stored, name):
    complete = stored / f"{name}complete"
    released = json.loads((complete / "result.json").read_bytes())
    assert_holds(make_fixtures.run(name, complete, ROWS).to_dict(), released, tolerance=0)

    scored = {}
    for state in ("unfinished", "fresh"):
        folder = stored / f"{name}{state}"
        outcome, scored[state] = watched(make_fixtures.run, name, folder, ROWS)
        assert_holds(outcome.to_dict(), released)
        for path in complete.rglob("*.parquet"):
            tables = pq.read_table(folder / path.relative_to(complete)), pq.read_table(path)
            assert_holds(*(table.to_pydict() for table in tables))
    assert scored["unfinished"] < scored["fresh"] / 2


def as_format_2(folder, **settings):
    """As it was released, which was before any rule depended on an option's being left out."""
    manifest = json.loads((folder / "run.json").read_text())
    for run in manifest["runs"]:
        del run["prompted_window"], run["finds_markup"], run["follows_template"], run["digest"]
        run.update(settings)
    kept = {name: manifest[name] for name in ("statistics", "input", "reference", "mark")}
    (folder / "run.json").write_text(json.dumps(kept | {"tracks": manifest["runs"], "format": 2}))


def as_format_1(folder):
    as_format_2(folder)
    manifest = json.loads((folder / "run.json").read_text())
    for run in manifest["tracks"]:
        del run["added"], run["special_tokens"]
    (folder / "run.json").write_text(json.dumps(manifest | {"format": 1}))


def test_a_figure_of_format_1_that_has_been_corrected_is_not_passed_on(tmp_path):
    lm_eval = ppl.Scorer(tiny.model(), tiny.tokenizer(adds_bos=True), protocol="lm-eval")
    spaced = ppl.Scorer(tiny.model(), tiny.tokenizer_with_space_first())
    for name, scorer, text in (("lm-eval", lm_eval, "the river"), ("spaced", spaced, "<s>the river")):
        scorer.score(text, out=tmp_path / name)
        as_format_1(tmp_path / name)
        with pytest.raises(ppl.PplError, match="earlier version"):
            scorer.score(text, out=tmp_path / name)
    with pytest.warns(ppl.PplWarning, match="one BOS where lm-eval gives two"):
        assert ppl.compare_runs(tmp_path / "lm-eval", tmp_path / "lm-eval").ratio == 1


def test_a_spelled_bos_that_format_1_read_rightly_is_no_obstacle(tmp_path):
    scorer, text = ppl.Scorer(tiny.model(), tiny.tokenizer(adds_bos=True)), f"{tiny.BOS}the river"
    result = scorer.score(text, out=tmp_path)
    as_format_1(tmp_path)
    assert watched(scorer.score, text, out=tmp_path) == (result, 0)


def test_a_complete_run_filters_the_rows_that_it_scored_and_no_others(stored, tmp_path):
    model, tokenizer = make_fixtures.model_and_tokenizer()
    losses = [tiny.plain_sliding(model, ids, 64, 32) for ids in tokenizer(ROWS).input_ids]
    means = {at: nll / tokens for at, (nll, tokens) in enumerate(losses) if tokens}
    expected = sorted(sorted(means, key=means.get)[: (len(means) + 1) // 2])

    def kept(rows, name):
        lines = [json.dumps({"n": at, "body": text}) + "\n" for at, text in enumerate(rows)]
        (tmp_path / "rows.jsonl").write_text("".join(lines))
        ppl.filter_rows(
            stored / "complete", tmp_path / "rows.jsonl", out=tmp_path / name, keep=":50", field="body"
        )
        return [json.loads(line)["n"] for line in (tmp_path / name / "rows.jsonl").read_text().splitlines()]

    assert kept(ROWS, "kept") == expected
    for rows in (ROWS[::-1], ROWS[:-1], ["", *ROWS]):
        with pytest.raises(ppl.PplError, match="not the texts of the run"):
            kept(rows, "refused")
