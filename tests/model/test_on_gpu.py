"""The driver on a GPU. Nothing is downloaded."""

import copy
import warnings

import pytest
import torch

import ppl
from tests import tiny
from tests.model import architectures, reference
from tests.model.tails import with_tail

pytestmark = pytest.mark.gpu
KINDS = ["gpt2", "llama", "gemma2", "cohere", "phi", "mixtral"]


@pytest.mark.parametrize("model_type", KINDS)
def test_float32_matches_the_models_own_logits(model_type):
    model = architectures.build(model_type).cuda()
    scorer = ppl.Scorer(model)
    assert (scorer.engine.head.name, scorer.engine.backend) == ("fused", "triton")
    assert reference.largest_error(scorer, model) < 5e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", KINDS)
def test_16_bits_raise_no_false_alarm(model_type, dtype):
    model = architectures.build(model_type).to("cuda", dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ppl.PplWarning)
        scorer = ppl.Scorer(model)
    assert (scorer.engine.head.name, scorer.engine.can_batch) == ("fused", True)
    expected = reference.own_nll(model, reference.documents()).mean()
    assert scorer.score(reference.documents()).mean_nll == pytest.approx(expected, rel=5e-3)


def test_tf32_raises_no_false_alarm():
    # monkeypatch cannot undo this setting.
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        model = ppl.Scorer(architectures.build("llama").cuda()).engine
    finally:
        matmul.fp32_precision = before
    assert (model.head.name, model.can_batch) == ("fused", True)


@pytest.mark.parametrize(
    ("path", "tail"),
    [("replay", lambda z, *_: z.clamp(-20, 20)), ("logits", lambda z, *_: z + z.cumsum(1) / 100)],
)
def test_the_slower_paths_match_too(path, tail):
    model = with_tail(tail).cuda()
    scorer = ppl.Scorer(model)
    assert scorer.engine.head.name == path
    assert reference.largest_error(scorer, model) < 5e-4


@pytest.mark.parametrize(
    "device_map",
    [{"model": 0, "lm_head": "cpu"}, {"model": 0, "lm_head": "disk"}, {"model": "cpu", "lm_head": 0}],
)
def test_a_model_spread_over_devices_matches_the_same_on_one(device_map, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    whole = architectures.build("gemma2")
    model = accelerate.dispatch_model(copy.deepcopy(whole), device_map, offload_dir=tmp_path)
    assert reference.largest_error(ppl.Scorer(model), whole) < 5e-4


def test_a_scorer_follows_its_model_to_the_gpu():
    model = tiny.model()
    scorer = ppl.Scorer(model)
    model.cuda()
    assert scorer.score(reference.documents()).backend == "triton"
    assert reference.largest_error(scorer, tiny.model()) < 5e-4


def test_a_folder_loads_onto_the_gpu_in_its_own_dtype(tmp_path):
    pytest.importorskip("accelerate")
    tiny.model().bfloat16().save_pretrained(tmp_path)
    model = ppl.Scorer(tmp_path).engine
    assert (model.device.type, model.dtype) == ("cuda", "bfloat16")


def test_a_batchs_logits_never_exist():
    vocabulary, texts = 200_000, reference.documents([128] * 128)
    scorer = ppl.Scorer(architectures.build("llama", vocab_size=vocabulary).to("cuda", torch.bfloat16))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logits_bytes = scorer.score(texts).tokens * vocabulary * 2
    assert torch.cuda.max_memory_allocated() - before < logits_bytes / 20


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_streamed_layers_match_the_models_own_logits(model_type, tmp_path):
    pytest.importorskip("greenlet")
    model = architectures.build(model_type)
    model.save_pretrained(tmp_path)
    scorer = ppl.Scorer(tmp_path, bos="never", batch_tokens=32, stream_layers=True)
    assert scorer.engine.backend == "triton"
    assert reference.largest_error(scorer, model.cuda()) < 5e-4
