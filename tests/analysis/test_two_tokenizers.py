"""Two models that cut the text differently are compared by the byte."""

import math

import pytest

import ppl
from tests import tiny
from tests.analysis.reference import TEXTS, blunt

SIZES = 320, 280


def compare(texts, **options):
    base, other = (tiny.tokenizer(size) for size in SIZES)
    models = tiny.model(vocab_size=SIZES[0]), blunt(vocab_size=SIZES[1], context=96)
    return ppl.compare(*models, texts, tokenizer=base, other_tokenizer=other, **options), models


def test_each_model_scores_every_token_of_its_own_after_a_prefix():
    found, models = compare(TEXTS)
    size, totals = sum(len(text.encode()) for text in TEXTS), []
    for side, model, vocabulary in zip((found.base, found.other), models, SIZES, strict=True):
        documents = tiny.tokenizer(vocabulary)(TEXTS).input_ids
        totals.append(sum(float(tiny.plain_nll(model, [0, *ids]).sum()) for ids in documents))
        assert (side.tokens, side.bytes) == (sum(map(len, documents)), size)
        assert side.nll == pytest.approx(totals[-1], rel=1e-6)
    assert found.ratio == pytest.approx(math.exp((totals[1] - totals[0]) / size), rel=1e-5)
    assert found.ratio_interval[0] < found.ratio < found.ratio_interval[1]
    assert (found.per, found.kl, found.top1_agreement) == ("byte", None, None)
    assert "token perplexities cannot be compared" in found.verdict


@pytest.mark.parametrize("options", [{}, {"window": 32, "stride": 32}, {"protocol": "lm-eval"}])
def test_no_byte_of_a_long_text_is_left_out(options):
    text = tiny.prose(400)
    found, _ = compare(text, **options)
    for side, vocabulary in zip((found.base, found.other), SIZES, strict=True):
        assert (side.tokens, side.bytes) == (
            len(tiny.tokenizer(vocabulary)(text).input_ids),
            len(text.encode()),
        )


def test_a_join_that_the_tokenizers_cut_differently_is_refused_unless_it_is_too_little_to_matter():
    last = [tiny.tokenizer(size).tokenize("a north")[-1] for size in SIZES]
    row = {"prompt": "a nort", "completion": "h"}
    with pytest.raises(ppl.PplError, match=rf"different bytes \({len(last[0])} and {len(last[1])}\)"):
        compare([row])
    with pytest.warns(ppl.PplWarning, match="different bytes"):
        compare([row, tiny.prose(1200)])


def test_the_progress_bar_shows_one_models_perplexity_and_not_a_mixture(monkeypatch):
    shown = []
    monkeypatch.setattr(
        "rich.progress.Progress.update", lambda *_, description, **__: shown.append(description)
    )
    found, _ = compare(tiny.prose(100))
    figures = {float(status.split()[-1]) for status in shown}
    assert sorted(figures) == pytest.approx(sorted([found.base.perplexity, found.other.perplexity]), rel=1e-4)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (TEXTS, {"bos": "never"}, 'bos="never"'),
        (TEXTS, {"bos": "document", "window": 32, "stride": 32}, 'bos="document"'),
        (TEXTS, {"protocol": "gptq"}, "gptq"),
        (TEXTS, {"protocol": "llama.cpp"}, "llama.cpp"),
        ([[5, 6, 7]], {}, "token ids"),
    ],
    ids=["never", "document", "gptq", "llama.cpp", "ids"],
)
def test_what_would_leave_bytes_out_is_refused(texts, options, cause):
    with pytest.raises(ppl.PplError, match=f"tokenizers differ.*{cause}"):
        compare(texts, **options)
