"""A run folder knows the settings of a model that its weights do not show."""

import json

import pytest
import torch

import ppl
from tests.model import architectures, reference
from tests.storage.test_released_formats import as_format_1

TEXTS = reference.documents()


def with_torchao(config, **settings):
    quantization = pytest.importorskip("torchao.quantization")
    model = architectures.build("llama")
    quantization.quantize_(model.model, getattr(quantization, config)(**settings))
    return model


def quantize_activations(module, inputs):
    return ((inputs[0] * 8).round() / 8,)


def with_hook():
    model = architectures.build("llama")
    model.model.layers[0].mlp.register_forward_pre_hook(quantize_activations)
    return model


def with_torch_ao(factor):
    model = architectures.build("llama")
    model.model.layers[0].mlp.up_proj.weight.data *= factor
    torch.ao.quantization.quantize_dynamic(model.model.layers[0].mlp, inplace=True)
    return model


def with_lora(scale):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(architectures.build("llama"), config)
    model.model.model.layers[0].self_attn.v_proj.set_scale("default", scale)
    return model


PAIRS = {
    "activations": (
        lambda: with_torchao("Int8WeightOnlyConfig"),
        lambda: with_torchao("Int8DynamicActivationInt8WeightConfig"),
    ),
    "a hook": (with_hook, lambda: architectures.build("llama")),
    "packed weights": (lambda: with_torch_ao(1), lambda: with_torch_ao(2)),
    "a LoRA's scale": (lambda: with_lora(1), lambda: with_lora(0.5)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_folder_refuses_a_model_that_differs_only_in_a_setting(name, tmp_path):
    first, second = PAIRS[name]
    result = ppl.perplexity(first(), TEXTS, out=tmp_path)
    assert ppl.perplexity(first(), TEXTS, out=tmp_path) == result
    assert ppl.perplexity(second(), TEXTS).nll != pytest.approx(result.nll, rel=1e-6)
    with pytest.raises(ppl.PplError, match="another model"):
        ppl.perplexity(second(), TEXTS, out=tmp_path)


def test_a_folder_of_format_1_cannot_vouch_for_a_quantized_model(tmp_path):
    model = with_torchao("Int8WeightOnlyConfig")
    ppl.perplexity(model, TEXTS, out=tmp_path)
    as_format_1(tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["tracks"][0]["models"][0]["quantization"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(ppl.PplError, match=r"quantized in another way.*earlier version"):
        ppl.perplexity(model, TEXTS, out=tmp_path)
