"""Folders as each released format wrote them still open. Never write these fixtures again: add new ones."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppl
from ppl.storage.manifest import FORMAT
from tests import tiny
from tests.storage.corpus import after_each_batch, tokens_in


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "stored")


def test_a_complete_run_is_read_back_and_an_unfinished_one_resumes(stored, monkeypatch):
    model, tokenizer = (
        kind.from_pretrained(stored / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    documents = tokenizer(json.loads((stored / "rows.json").read_bytes())).input_ids
    nll, tokens = map(sum, zip(*(tiny.plain_sliding(model, ids, 64, 32) for ids in documents), strict=True))
    scorer = ppl.Scorer(stored / "model")
    launched = after_each_batch(monkeypatch, lambda _: None)

    complete = scorer.score(ppl.read(stored / "rows.json"), out=stored / "complete")
    assert not launched
    resumed = scorer.score(ppl.read(stored / "rows.json"), out=stored / "unfinished")
    assert 0 < tokens_in(launched) < tokens
    for result in (complete, resumed):
        assert (result.nll, result.tokens) == (pytest.approx(nll, rel=1e-6), tokens)
    assert ppl.compare_runs(stored / "complete", stored / "unfinished").ratio == pytest.approx(1)
