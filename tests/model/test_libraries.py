"""Models that peft, accelerate and torchao have changed."""

import copy
import warnings

import pytest
import torch

import ppl
from ppl.api.loading import load
from ppl.core.options import Options
from ppl.model import float32, heads
from ppl.scoring.run import Run
from tests.model import architectures, reference
from tests.model.state import snapshot

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

ADAPTERS = {
    "LoRA in the body": ("fused", "LoraConfig", {"target_modules": ["v_proj"], "init_lora_weights": False}),
    "LoRA on the head": ("replay", "LoraConfig", {"target_modules": ["lm_head"], "init_lora_weights": False}),
    "DoRA on the head": (
        "replay",
        "LoraConfig",
        {"target_modules": ["lm_head"], "init_lora_weights": False, "use_dora": True, "lora_dropout": 0.5},
    ),
    "a head of its own": (
        "replay",
        "LoraConfig",
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ),
    "prompt tuning": ("fused", "PromptTuningConfig", {"num_virtual_tokens": 5}),
    "prefix tuning": ("fused", "PrefixTuningConfig", {"num_virtual_tokens": 5}),
}


def adapted(name, dtype=torch.float32):
    peft = pytest.importorskip("peft")
    _, kind, settings = ADAPTERS[name]
    torch.manual_seed(0)
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(architectures.build("llama").to(dtype), config).eval()
    if name == "a head of its own":
        model.get_output_embeddings().modules_to_save["default"].weight.data.mul_(0.9)
    return model


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_counts_and_is_left_as_it_was(name):
    model = adapted(name).train()
    before = snapshot(model)
    scorer = ppl.Scorer(model)
    ours = reference.our_nll(scorer, reference.documents())
    assert snapshot(model) == before
    assert scorer.engine.head.name == ADAPTERS[name][0]
    assert ours == pytest.approx(reference.own_nll(model.eval(), reference.documents()), abs=1e-4)
    assert reference.largest_error(scorer, architectures.build("llama")) > 0.01


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_can_be_left_out(name):
    model, texts = adapted(name).requires_grad_(False), reference.documents()
    before, expected = snapshot(model)["parameters"], reference.own_nll(model, texts)
    scorer = ppl.Scorer(model)
    scorer.run = Run.of([load(model, None, Options(), without_adapter=True)], Options())
    assert reference.largest_error(scorer, architectures.build("llama")) < 1e-4
    assert snapshot(model)["parameters"] == before
    assert (reference.own_nll(model, texts) == expected).all()


def test_virtual_tokens_take_up_context():
    assert ppl.Scorer(adapted("prompt tuning")).engine.info.context == 128 - 5


def test_a_16_bit_head_with_a_lora_gives_unrounded_logits():
    model, (ids,) = adapted("LoRA on the head", torch.bfloat16), reference.documents((40,))
    with torch.no_grad():
        hidden = model.base_model.model.model(torch.tensor([ids[:-1]])).last_hidden_state[0]
        logits = copy.deepcopy(model.get_output_embeddings()).double()(hidden.double())
    expected = -logits.log_softmax(-1)[range(39), ids[1:]].numpy()
    assert reference.our_nll(ppl.Scorer(model), [ids]) == pytest.approx(expected, abs=1e-4)


def test_a_saved_run_tells_adapters_of_the_same_config_apart():
    model = adapted("LoRA in the body")
    model.add_adapter("second", copy.deepcopy(model.active_peft_config))
    causal = ppl.Scorer(model).engine
    first = causal.fingerprint()
    model.set_adapter("second")
    assert causal.fingerprint() != first
    model.set_adapter("default")
    assert causal.fingerprint() == first


@pytest.mark.parametrize(
    ("device_map", "path"),
    [
        ({"model": "cpu", "lm_head": "disk"}, "replay"),
        ({"model": "disk", "lm_head": "cpu"}, "fused"),
    ],
)
def test_a_model_offloaded_to_disk_matches_the_same_in_memory(device_map, path, tmp_path):
    from accelerate import dispatch_model

    whole = architectures.build("gemma2")
    model = dispatch_model(copy.deepcopy(whole), device_map, offload_dir=tmp_path)
    assert model.lm_head.weight.is_meta == (path == "replay")
    before = snapshot(model)
    scorer = ppl.Scorer(model)
    assert scorer.engine.head.name == path
    assert reference.largest_error(scorer, whole) < 1e-4
    assert scorer.engine.fingerprint()["weights"] == ppl.Scorer(whole).engine.fingerprint()["weights"]
    assert snapshot(model) == before


@pytest.mark.parametrize("body", ["cpu", "disk"])
def test_an_offloaded_head_is_not_read_again_for_each_chunk_of_rows(body, tmp_path, monkeypatch):
    from accelerate import dispatch_model

    whole, texts = architectures.build("gemma2"), reference.documents((40, 40))
    model = dispatch_model(copy.deepcopy(whole), {"model": body, "lm_head": "disk"}, offload_dir=tmp_path)
    scorer, weights = ppl.Scorer(model), []
    monkeypatch.setattr(heads, "_CHUNK_LOGITS", 1)
    right = float32.linear
    monkeypatch.setattr(float32, "linear", lambda *given: weights.append(given[1]) or right(*given))
    assert reference.largest_error(scorer, whole, texts) < 1e-4
    # 78 rows, in chunks of 16.
    assert (len(weights), len(set(map(id, weights))), model.lm_head.weight.is_meta) == (5, 1, True)


def quantized(dtype, heads_too=True):
    quantization = pytest.importorskip("torchao.quantization")
    model = architectures.build("llama").to(dtype)
    quantization.quantize_(model if heads_too else model.model, quantization.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(("heads_too", "path"), [(True, "replay"), (False, "fused")])
def test_a_quantized_model_matches_its_own_logits(heads_too, path):
    model = quantized(torch.float32, heads_too)
    scorer, whole = ppl.Scorer(model), architectures.build("llama")
    assert scorer.engine.head.name == path
    assert reference.largest_error(scorer, model) < 1e-4
    assert reference.largest_error(scorer, whole) > 0.01
    assert scorer.engine.fingerprint()["weights"] != ppl.Scorer(whole).engine.fingerprint()["weights"]


def test_a_quantized_16_bit_head_gives_unrounded_logits():
    with warnings.catch_warnings():
        # A random model with large logits does worse than a uniform guess, and is rightly warned of that.
        warnings.filterwarnings("error", "(?!The loss is above)", ppl.PplWarning)
        result = ppl.perplexity(quantized(torch.bfloat16), reference.documents())
    assert (result.path, "logits=" in result.signature) == ("replay", False)
