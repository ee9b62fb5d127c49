"""One model of each kind, and the sweep that covers the rest."""

import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import ppl
from tests.model import architectures, reference, sweep
from tests.model.shrinking import VOCABULARY

KINDS = {
    "gpt2": "fused",
    "gpt_neox": "fused",
    "llama": "fused",
    "qwen3": "fused",
    "gemma2": "fused",
    "gemma3_text": "fused",
    "gemma3": "fused",
    "llava": "fused",
    "cohere": "fused",
    "granite": "fused",
    "phi": "fused",
    "mixtral": "fused",
    "mamba": "fused",
    "roberta": "fused",
    "dory": "replay",
    "prophetnet": "logits",
}


def build(model_type, **settings):
    if not architectures.exists(model_type):
        pytest.skip(f"this transformers has no {model_type}")
    return architectures.build(model_type, **settings)


@pytest.mark.parametrize(("model_type", "path"), KINDS.items())
def test_each_token_matches_the_models_own_logits(model_type, path):
    outcome = sweep.judge(build(model_type))
    assert outcome.verdict == path, outcome.detail


def test_documents_of_unequal_length_share_one_batch():
    model = build("llama")
    scorer = ppl.Scorer(model)
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    scorer.score(reference.documents())
    assert shapes[-1] == (len(reference.LENGTHS), max(reference.LENGTHS) - 1)


@pytest.mark.parametrize(
    ("model_type", "settings", "scale", "softcap"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0}, 1, 30),
        ("cohere", {"logit_scale": 0.0625}, 0.0625, None),
        ("granite", {"logits_scaling": 6.0}, 1 / 6, None),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_probe_reads_what_the_config_says_in_any_dtype(model_type, settings, scale, softcap, dtype):
    head = ppl.Scorer(build(model_type, **settings).to(dtype)).engine.head.weights
    assert (head.scale, head.softcap) == (pytest.approx(scale, rel=1e-6), softcap)


def test_the_test_models_reach_their_softcap():
    assert reference.own_logits(build("gemma2"), reference.documents()[0]).abs().max() > 0.9 * 30


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "phi", "mixtral", "mamba"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_raise_no_false_alarm(model_type, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ppl.PplWarning)
        model = ppl.Scorer(build(model_type).to(dtype)).engine
    assert (model.head.name, model.can_batch, model.head.rounded_logits) == ("fused", True, None)


@pytest.mark.parametrize(
    ("model_type", "context"),
    [("gpt2", 128), ("mpt", 128), ("gemma3", 128), ("roberta", 126), ("mamba", None), ("bloom", None)],
)
def test_the_context_comes_from_the_config(model_type, context):
    scorer = ppl.Scorer(build(model_type))
    assert scorer.engine.info.context == context
    assert f"window={context or 2048} " in scorer.score(reference.documents((300,))).signature


def test_a_whole_context_of_input_fits_a_table_of_positions():
    """The lm-eval protocol alone reads as many tokens as the window has."""
    result = ppl.perplexity(build("roberta"), reference.documents((300,)), protocol="lm-eval")
    assert result.tokens == 300


def test_padding_does_not_cross_the_length_at_which_rope_switches():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 1e4}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=20)
    texts = reference.documents((24, 22, 21, 20))
    whole, start = (reference.own_logits(model, ids) for ids in (texts[0], texts[0][:21]))
    assert (whole[:20] - start).abs().max() > 0.01
    assert reference.largest_error(ppl.Scorer(model), model, texts) < 1e-4


def test_a_head_wider_than_the_tokenizer_keeps_all_its_columns():
    from tests import tiny

    model, tokenizer, text = build("llama", vocab_size=VOCABULARY + 64), tiny.tokenizer(), tiny.prose(20)
    ours = -np.array(ppl.Scorer(model, tokenizer).tokens(text).logprob[1:])
    assert ours == pytest.approx(reference.own_nll(model, [tokenizer(text).input_ids]), abs=1e-4)


def test_the_sweep_calls_a_lost_softcap_wrong(monkeypatch):
    from ppl.model.heads import FusedHead

    def uncapped(head, rows, targets, statistics, variance=False):
        return {"logprob": ppl.token_logprobs(rows, head.weights.weight, targets)}

    monkeypatch.setattr("ppl.model.probe._check_kernel", lambda *_: None)
    monkeypatch.setattr(FusedHead, "scores", uncapped)
    assert sweep.judge(build("gemma2")).verdict == "WRONG"


@pytest.mark.skipif(sys.platform != "linux", reason="the sweep needs Linux")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("builder", "seconds", "detail"),
    [
        (lambda: time.sleep(600), 0.2, "no answer"),
        (lambda: bytearray(1 << 30), 60, "MemoryError"),
        (lambda: os._exit(1), 60, "died"),
    ],
)
def test_the_sweep_survives_a_class_that_cannot_be_built(builder, seconds, detail):
    outcome = sweep.isolated(builder, seconds=seconds, spare_bytes=1 << 28)
    assert outcome.verdict == "unbuilt"
    assert detail in outcome.detail


@pytest.mark.skipif(sys.platform != "linux", reason="the sweep needs Linux")
def test_the_sweep_loads_llama_from_the_repositorys_root():
    """There, our `kernels` folder could pass for the package of that name which transformers imports."""
    command = [sys.executable, "-m", "tests.model.sweep", "--from-disk", "llama", "xlnet"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"fused: 1", "refused: 1", "WRONG: 0"} <= set(done.stdout.splitlines())
