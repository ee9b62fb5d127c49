"""Comparisons of saved runs, and saved comparisons."""

import json
from functools import partial

import pytest

import ppl
from tests import tiny
from tests.analysis.reference import TEXTS, blunt
from tests.storage.corpus import interrupted, watched


def save(folder, model, texts=TEXTS, **options):
    ppl.perplexity(model, texts, tokenizer=tiny.tokenizer(model.config.vocab_size), out=folder, **options)
    return folder


def live(other, **options):
    tokenizers = {"tokenizer": tiny.tokenizer(), "other_tokenizer": tiny.tokenizer(other.config.vocab_size)}
    return ppl.compare(tiny.model(), other, TEXTS, **tokenizers, **options)


def assert_alike(found, expected):
    assert (found.ratio, *found.ratio_interval) == pytest.approx(
        (expected.ratio, *expected.ratio_interval), rel=1e-5
    )
    assert (found.winner, found.per) == (expected.winner, expected.per)
    assert [gap.index for gap in found.top_documents] == [gap.index for gap in expected.top_documents] != []


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base"), tiny.model(), bos="document")


@pytest.mark.parametrize("vocabulary", [320, 280])
def test_two_saved_runs_give_what_the_two_models_give_together(tmp_path, base, vocabulary):
    other = blunt(vocab_size=vocabulary)
    found = ppl.compare_runs(base, save(tmp_path, other, bos="document", batch_tokens=300))
    assert_alike(found, live(other, bos="document"))
    assert (found.kl, found.top1_agreement) == (None, None)


def test_runs_whose_tokenizers_differ_in_the_prefix_alone_are_compared_by_the_byte(tmp_path, base):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = tokenizer.convert_ids_to_tokens(1)
    ppl.perplexity(blunt(), TEXTS, tokenizer=tokenizer, out=tmp_path, bos="document")
    tokenizers = {"tokenizer": tiny.tokenizer(), "other_tokenizer": tokenizer}
    expected = ppl.compare(tiny.model(), blunt(), TEXTS, **tokenizers, bos="document")
    assert_alike(ppl.compare_runs(base, tmp_path), expected)
    assert expected.per == "byte"


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (TEXTS[1:], {"bos": "document"}, r"differ in text \(\w+ and \w+\)\."),
        (TEXTS, {"bos": "document", "stride": 8}, r"differ in stride \(32 and 8\)\."),
        (TEXTS, {"bos": "document", "window": 48, "stride": 32}, r"differ in window \(64 and 48\)\."),
        (TEXTS, {}, "differ in bos"),
        (TEXTS, {"protocol": "lm-eval"}, r"differ in protocol \(sliding and lm-eval\)"),
    ],
    ids=["text", "stride", "window", "bos", "protocol"],
)
def test_runs_that_differ_are_refused_and_the_difference_is_named(tmp_path, base, texts, options, cause):
    with pytest.raises(ppl.PplError, match=cause):
        ppl.compare_runs(base, save(tmp_path, blunt(), texts, **options))


def test_another_tokenizers_run_that_left_bytes_out_is_refused(tmp_path, base):
    with pytest.raises(ppl.PplError, match="must score every byte"):
        ppl.compare_runs(base, save(tmp_path, blunt(vocab_size=280)))


def test_a_folder_without_a_complete_run_is_refused(tmp_path, base):
    with pytest.raises(ppl.PplError, match="holds no saved run"):
        ppl.compare_runs(base, tmp_path)
    interrupted(partial(save, tmp_path, blunt(), batch_tokens=200), 2)
    with pytest.raises(ppl.PplError, match="not complete"):
        ppl.compare_runs(base, tmp_path)


@pytest.mark.parametrize("vocabulary", [320, 280])
def test_a_saved_comparison_resumes_and_holds_both_runs(tmp_path, vocabulary):
    other = blunt(vocab_size=vocabulary)
    before = interrupted(partial(live, other, out=tmp_path, batch_tokens=300), 5, loads=2)
    found, after = watched(live, other, out=tmp_path, loads=2)
    scored = found.base.tokens + (found.other.tokens if found.per == "byte" else 0)
    assert 0 < before == scored - after
    unbroken = live(other)
    assert_alike(found, unbroken)
    assert found.kl == (unbroken.kl and pytest.approx(unbroken.kl, rel=1e-6))
    assert json.loads((tmp_path / "result.json").read_text()) == found.to_dict()
    assert live(other, out=tmp_path) == found
    assert_alike(ppl.compare_runs(tmp_path / "base", tmp_path / "other"), unbroken)
    with pytest.raises(ppl.PplError, match="holds a comparison"):
        ppl.compare_runs(tmp_path, tmp_path)
