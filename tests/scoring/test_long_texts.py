"""A long text is scored while it is tokenized, with the result that it gets when it is tokenized first."""

import re
import threading

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl
from ppl.scoring import window_table
from ppl.tokenizing.tokenizer import FastTokenizer
from tests import processes, tiny
from tests.storage.corpus import Batches, interrupted, watched

MODEL, TEXT = tiny.model(), tiny.prose(3000)


def in_stages(patch):
    patch.setattr("ppl.tokenizing.ids.LONG_TEXT_BYTES", 1000)
    patch.setattr("ppl.tokenizing.tokenizer.LONG_TEXT_BYTES", 1000)
    patch.setattr("ppl.tokenizing.pieces.PIECE_BYTES", 512)
    patch.setattr("os.cpu_count", lambda: 1)


def test_the_first_batch_comes_before_the_text_is_all_tokenized(monkeypatch):
    in_stages(monkeypatch)
    has_begun, encode = threading.Event(), FastTokenizer._in_one_call

    def with_the_end_held_back(tokenizer, backend, texts):
        assert not any(b"THE END" in text for text in texts) or has_begun.wait(processes.PATIENCE / 10)
        return encode(tokenizer, backend, texts)

    scorer = ppl.Scorer(MODEL, tiny.tokenizer())
    monkeypatch.setattr(FastTokenizer, "_in_one_call", with_the_end_held_back)
    with Batches(lambda _: has_begun.set()):
        result = scorer.score(TEXT + " THE END")
    nll, tokens = tiny.plain_sliding(MODEL, tiny.tokenizer()(TEXT + " THE END").input_ids, 64, 32)
    assert (result.nll, result.tokens) == (pytest.approx(nll, rel=1e-6), tokens)


@pytest.mark.parametrize("template", ["$A", "<A> <B> $A <B>"])
@pytest.mark.parametrize("protocol", ["sliding", "gptq", "llama.cpp", "lm-eval"])
def test_every_protocol_gives_each_token_the_same_score(protocol, template, tmp_path, monkeypatch):
    scorer = ppl.Scorer(MODEL, tiny.tokenizer_adding(template), protocol=protocol)
    texts = TEXT if protocol == "llama.cpp" else ["a river", "", TEXT]
    first = scorer.score(texts, out=tmp_path / "first", save_tokens=True)
    in_stages(monkeypatch)
    staged = scorer.score(texts, out=tmp_path / "staged", save_tokens=True)
    for name in ("signature", "tokens", "bytes", "words", "unscored_tokens"):
        assert getattr(staged, name) == getattr(first, name)
    assert staged.interval == pytest.approx(first.interval)
    expected, found = (pq.read_table(tmp_path / run / "tokens.parquet") for run in ("first", "staged"))
    for name, column in expected.to_pydict().items():
        assert found[name].to_pylist() == pytest.approx(column, abs=1e-4), name


@pytest.mark.parametrize("batches", [1, 5])
def test_a_run_that_is_broken_off_before_the_text_is_counted_resumes(batches, tmp_path, monkeypatch):
    in_stages(monkeypatch)
    scorer = ppl.Scorer(MODEL, tiny.tokenizer(), batch_tokens=1000)
    before = interrupted(lambda: scorer.score(TEXT, out=tmp_path), batches)
    result, after = watched(scorer.score, TEXT, out=tmp_path)
    nll, tokens = tiny.plain_sliding(MODEL, tiny.tokenizer()(TEXT).input_ids, 64, 32)
    assert (result.nll, result.tokens, before + after) == (pytest.approx(nll, rel=1e-6), tokens, tokens)
    assert pq.read_table(tmp_path / "documents.parquet")["tokens"].to_pylist() == [tokens]


@given(st.text("ab \n\t\x1c\u00a0\u3000世", max_size=30), st.integers(4, 40))
def test_words_are_counted_as_lm_eval_does_however_the_text_is_cut(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(window_table, "_COUNTED_BYTES", size)
        assert window_table._words(text.encode()) == len(re.split(r"\s+", text))
