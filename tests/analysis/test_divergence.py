"""Where two models diverge, and the statistics that llama.cpp prints."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl
from benchmarks.suites import llama_cpp
from ppl.analysis.percentiles import Histogram
from ppl.analysis.positions import merge_bins
from tests import tiny
from tests.analysis.reference import noisy, plain


@pytest.fixture(scope="module")
def pair():
    """Half of the text is the base's own first choices, so that it is sure of some tokens."""
    base, other = tiny.model(), noisy(0.05)
    base.transformer.ln_f.weight.data *= 3
    ids = torch.randint(320, (12, 48), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        for at in range(1, 48, 2):
            ids[:, at] = base(ids[:, :at]).logits[:, -1].argmax(-1)
    found = ppl.compare(base, other, ids.tolist(), by_position=True, batch_tokens=100, bos="never")
    return found, plain(base, other, ids.tolist())


def test_kl_by_position_and_by_confidence_are_means_over_their_tokens(pair):
    found, expected = pair
    contexts, confidence = torch.tensor([at for _, at in expected.places]), (-expected.base_nll).exp()
    chosen = [(it, (it.context <= contexts) & (contexts <= it.last_context)) for it in found.kl_by_position]
    chosen += [(it, (it.low <= confidence) & (confidence < it.high)) for it in found.kl_by_confidence]
    assert (len(found.kl_by_confidence), sum(it.tokens for it, _ in chosen)) == (6, 2 * len(contexts))
    for each, mask in chosen:
        assert (each.tokens, each.mean_kl) == pytest.approx(
            (int(mask.sum()), float(expected.kl[mask].mean())), rel=1e-4
        )
    assert ppl.Comparison.from_dict(json.loads(json.dumps(found.to_dict()))) == found


def test_the_errors_the_correlation_and_the_percentiles_are_those_of_scipy(pair):
    found, expected = pair
    base, other = expected.base_nll.numpy(), expected.nll.numpy()
    changes, (first, second) = np.exp(-other) - np.exp(-base), np.exp([base.mean(), other.mean()])
    assert found.standard_errors == pytest.approx(
        {
            "base_perplexity": first * stats.sem(base),
            "perplexity": second * stats.sem(other),
            "perplexity_difference": stats.sem(second * other - first * base),
            "ratio": second / first * stats.sem(other - base),
            "log_ratio": stats.sem(other - base),
            "kl": stats.sem(expected.kl),
            "delta_p_mean": stats.sem(changes),
            "delta_p_rms": stats.sem(changes**2) / 2 / math.sqrt(np.mean(changes**2)),
            "top1_agreement": stats.sem(expected.agrees.double()),
        },
        rel=1e-4,
    )
    assert found.correlation == pytest.approx(stats.pearsonr(base, other).statistic, rel=1e-5)
    exact = np.percentile(changes, list(map(float, found.delta_p_percentiles)))
    assert list(found.delta_p_percentiles.values()) == pytest.approx(exact, rel=0.0013, abs=1e-7)


def test_a_model_against_itself_or_on_one_token_has_no_made_up_error():
    same = ppl.compare(tiny.model(), tiny.model(), [[5, 6, 7, 8]], bos="never")
    assert (same.correlation, same.standard_errors["delta_p_rms"], same.kl_by_position) == (
        pytest.approx(1),
        0,
        None,
    )
    one = ppl.compare(tiny.model(), noisy(0.1), [[5, 6]], bos="never")
    assert {one.correlation, *one.standard_errors.values()} == {None}


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=40), st.floats(0, 100))
def test_merged_histograms_give_numpys_percentiles_to_a_bin(values, percent):
    first, second = Histogram(), Histogram()
    first.add(np.array(values[::2]))
    second.add(np.array(values[1::2]))
    first.merge(second)
    neighbours = [abs(np.percentile(values, percent, method=it)) for it in ("lower", "higher")]
    assert first.interpolated_percentile(percent) == pytest.approx(
        np.percentile(values, percent), abs=0.0012 * max(neighbours) + 1e-9
    )
    assert (first.percentile(0), first.percentile(100)) == (min(values), max(values))


def test_bins_are_merged_by_doublings_and_weighted_by_their_tokens():
    bins = [(1, 1, 1, 9.0), (2, 2, 3, 1.0), (3, 3, 1, 1.0), (4, 4, 1, 2.0), (5, 5, 2, 4.0)]
    assert list(merge_bins(bins, 3)) == [(1, 2, 4, 3.0), (3, 4, 2, 1.5), (5, 5, 2, 4.0)]
    assert list(merge_bins(bins, 5)) == bins


@pytest.mark.skipif(not shutil.which(llama_cpp.PROGRAM), reason="needs llama.cpp")
def test_every_statistic_of_llama_perplexity_is_given_and_agrees(tmp_path):
    from tests.model.test_gguf import llama, write

    models = llama(), llama()
    for model in models:
        # llama.cpp's file holds no probability under e⁻¹⁶ of the largest, so the logits are kept within that.
        model.lm_head.weight.data *= 0.5
    generator = torch.Generator().manual_seed(0)
    for parameter in models[1].parameters():
        parameter.data += 0.1 * parameter.std() * torch.randn(parameter.shape, generator=generator)
    base, other = (write(tmp_path / f"{at}.gguf", model) for at, model in enumerate(models))
    text, logits = tmp_path / "text", tmp_path / "logits"
    text.write_text(tiny.prose(400), "utf-8")
    flags = "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    llama_cpp.perplexity(base, text, 64, "--kl-divergence-base", str(logits), *flags)
    theirs = llama_cpp.kl_statistics(other, text, 64, logits, *flags)
    found = ppl.compare(base, other, text.read_text("utf-8"), protocol="llama.cpp", window=64)
    errors = found.standard_errors
    ours = {
        "Mean PPL(Q)": [found.other.perplexity, errors["perplexity"]],
        "Mean PPL(base)": [found.base.perplexity, errors["base_perplexity"]],
        "Cor(ln(PPL(Q)), ln(PPL(base)))": [100 * found.correlation],
        "Mean ln(PPL(Q)/PPL(base))": [found.log_ratio, errors["log_ratio"]],
        "Mean PPL(Q)/PPL(base)": [found.ratio, errors["ratio"]],
        "Mean PPL(Q)-PPL(base)": [found.perplexity_difference, errors["perplexity_difference"]],
        "Mean KLD": [found.kl, errors["kl"]],
        "Mean Δp": [100 * found.delta_p_mean, 100 * errors["delta_p_mean"]],
        "RMS Δp": [100 * found.delta_p_rms, 100 * errors["delta_p_rms"]],
        "Same top p": [100 * found.top1_agreement, 100 * errors["top1_agreement"]],
    }
    for percent, change in found.delta_p_percentiles.items():
        label = {"0": "Minimum", "50": "Median", "100": "Maximum"}.get(percent, f"{float(percent):.1f}%")
        ours |= {f"{label} Δp": [100 * change], f"{label} KLD": [found.kl_percentiles[percent]]}
    assert len(theirs) >= 30
    for label, values in theirs.items():
        # llama.cpp interpolates between the KLs of two tokens, which lie far apart in the tails.
        is_kl_percentile = label.endswith("% KLD")
        assert ours[label] == pytest.approx(values, rel=0.15 if is_kl_percentile else 0.01, abs=6e-4), label
