"""Two models that read the same tokens."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import stats

import ppl
from tests import tiny
from tests.analysis.reference import TEXTS, blunt, plain

TOKENIZER = tiny.tokenizer()
IDS = TOKENIZER(TEXTS).input_ids


def compare(base, other, texts=TEXTS, **options):
    return ppl.compare(base, other, texts, tokenizer=TOKENIZER, **options)


@pytest.fixture(scope="module")
def pair():
    """Their hidden sizes differ."""
    base, other = blunt(1, width=24), tiny.model()
    return compare(base, other, batch_tokens=700), plain(base, other, IDS)


def test_both_totals_their_ratio_kl_and_agreement_are_those_of_plain_logits(pair):
    found, expected = pair
    assert found.base.tokens == found.other.tokens == len(expected.places)
    assert found.base.nll == pytest.approx(float(expected.base_nll.sum()), rel=1e-6)
    assert found.other.nll == pytest.approx(float(expected.nll.sum()), rel=1e-6)
    assert found.ratio == pytest.approx(math.exp((expected.nll - expected.base_nll).mean()), rel=1e-5)
    assert found.kl == pytest.approx(float(expected.kl.mean()), rel=1e-5)
    assert found.top1_agreement == pytest.approx(float(expected.agrees.double().mean()))


def test_the_change_in_the_true_tokens_probability_is_that_of_plain_logits(pair):
    found, expected = pair
    changes = (-expected.nll).exp() - (-expected.base_nll).exp()
    mean, rms = float(changes.mean()), float(changes.square().mean().sqrt())
    assert (found.delta_p_mean, found.delta_p_rms) == pytest.approx((mean, rms), rel=1e-4)
    assert f"mean {mean:+.3%}   RMS {rms:.3%}" in str(found)
    assert f"kl={expected.kl.mean():.4g}" in repr(found)


def test_the_interval_of_kl_is_that_of_batch_means():
    # Five blocks of 256 ids, in each of which as many tokens are scored, so the groups are the blocks.
    ids = torch.randint(320, (20, 64), generator=torch.Generator().manual_seed(0)).tolist()
    base, other = blunt(1), tiny.model()
    means = plain(base, other, ids).kl.view(5, -1).mean(1).numpy()
    expected = stats.t.interval(0.95, 4, means.mean(), stats.sem(means))
    assert compare(base, other, ids).kl_interval == pytest.approx(expected, rel=1e-5)


def test_kl_percentiles_are_within_a_bin_of_the_exact_ones(pair):
    found, expected = pair
    exact = np.percentile(expected.kl, list(map(float, found.kl_percentiles)), method="inverted_cdf")
    assert list(found.main_kl_percentiles) == ["50", "90", "99", "99.9", "100"]
    assert list(found.kl_percentiles.values()) == pytest.approx(exact, rel=0.0012)


def test_the_top_tokens_and_documents_are_those_with_the_largest_gaps(pair):
    found, expected = pair
    gaps = expected.nll - expected.base_nll
    assert [token.gap for token in found.top_tokens] == pytest.approx(gaps.topk(10).values.tolist(), abs=1e-4)
    for token in found.top_tokens:
        row = expected.places.index((token.document, token.position))
        assert token.gap == pytest.approx(float(gaps[row]), abs=1e-4)
        assert token.context + token.text in TEXTS[token.document]
    owners = torch.tensor([index for index, _ in expected.places])
    top = torch.zeros(len(TEXTS), dtype=torch.float64).index_add(0, owners, gaps).topk(10)
    assert [document.index for document in found.top_documents] == top.indices.tolist()
    assert [document.gap for document in found.top_documents] == pytest.approx(top.values.tolist(), abs=1e-3)


def test_swapping_the_models_inverts_the_ratio_and_keeps_the_winner(pair):
    found, swapped = pair[0], compare(tiny.model(), blunt(1, width=24))
    assert (found.winner, swapped.winner) == ("base", "other")
    assert found.ratio_interval[0] < found.ratio < found.ratio_interval[1]
    assert swapped.ratio_interval == pytest.approx(
        [1 / end for end in reversed(found.ratio_interval)], rel=1e-5
    )
    assert [-token.gap for token in swapped.top_tokens] == pytest.approx(
        [token.gap for token in found.top_tokens], abs=1e-4
    )
    lower = f"its perplexity is {100 * (1 - 1 / found.ratio):.3g}% lower"
    assert found.verdict.startswith(f"The base model wins: {lower}")
    assert swapped.verdict.startswith(f"The other model wins: {lower}")


def test_a_comparison_survives_strict_json(pair):
    figures = json.loads(json.dumps(pair[0].to_dict(), allow_nan=False))
    assert ppl.Comparison.from_dict(figures) == pair[0]


def test_a_model_against_itself_has_no_gap_and_no_winner():
    found = compare(tiny.model(), tiny.model())
    assert 0 <= found.kl < 1e-6
    assert (found.top1_agreement, found.ratio, found.winner, found.top_tokens) == (1, 1, None, ())
    assert "holds 1" in found.verdict


def test_the_triton_kernel_gives_the_same_comparison():
    expected = plain(tiny.model(1), tiny.model(2), IDS[:2])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = compare(tiny.model(1).to(device), tiny.model(2).to(device), TEXTS[:2], backend="triton")
    assert found.other.backend == "triton"
    assert (found.base.nll, found.other.nll, found.kl) == pytest.approx(
        (float(expected.base_nll.sum()), float(expected.nll.sum()), float(expected.kl.mean())), rel=1e-4
    )


def test_a_short_text_gives_no_winner_however_wide_the_gap():
    found = compare(blunt(), tiny.model(), TEXTS[:5])
    assert found.ratio > 2
    assert (found.ratio_interval, found.winner) == (None, None)
    assert "too short" in found.verdict


@pytest.mark.parametrize("protocol", ["sliding", "gptq", "llama.cpp", "lm-eval"])
def test_each_side_equals_its_own_score_at_the_smaller_context(protocol):
    text, base, other = tiny.prose(1200), tiny.model(1), tiny.model(2, context=32)
    found = compare(base, other, text, protocol=protocol)
    for side, model in [(found.base, base), (found.other, other)]:
        alone = ppl.perplexity(model, text, tokenizer=TOKENIZER, protocol=protocol, window=32)
        assert (side.signature, side.tokens) == (alone.signature, alone.tokens)
        assert (side.nll, *side.interval) == pytest.approx((alone.nll, *alone.interval), rel=1e-6)


@pytest.mark.parametrize("widths", [(320, 384), (384, 320)])
def test_heads_padded_to_different_widths(widths):
    base, other = (tiny.model(seed, width) for seed, width in enumerate(widths))
    found, expected = compare(base, other, TEXTS[:20]), plain(base, other, IDS[:20])
    assert (found.base.nll, found.other.nll, found.kl) == pytest.approx(
        (float(expected.base_nll.sum()), float(expected.nll.sum()), float(expected.kl.mean())), rel=1e-5
    )


def test_token_ids_need_no_tokenizer():
    base, other = tiny.model(1), tiny.model(2)
    assert ppl.compare(base, other, IDS[:9]).kl == pytest.approx(
        float(plain(base, other, IDS[:9]).kl.mean()), rel=1e-5
    )


def test_one_checkpoint_in_two_precisions(tmp_path):
    folder = tiny.save(tmp_path)
    found = ppl.compare(folder, folder, TEXTS, dtype="float32", other_dtype="bfloat16")
    assert "float32" in found.base.signature
    assert "bfloat16" in found.other.signature
    assert 0 < found.kl < 0.01
    assert found.other.nll == pytest.approx(ppl.perplexity(folder, TEXTS, dtype="bfloat16").nll, rel=1e-4)


def test_chat_templates_that_differ_are_refused():
    first, second = tiny.tokenizer(), tiny.tokenizer()
    first.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    second.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    chat = {"messages": [{"role": "user", "content": "a penguin"}, {"role": "assistant", "content": "cold"}]}
    with pytest.raises(ppl.PplError, match="chat templates differ"):
        ppl.compare(tiny.model(), tiny.model(), [chat], tokenizer=first, other_tokenizer=second)
