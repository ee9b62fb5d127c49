"""Folders, adapters, GGUF files and a model's own code."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import ppl
from tests import tiny
from tests.model import architectures, gguf_file, reference

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
TEXT = tiny.prose(25)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(tmp_path):
    return save(architectures.build("llama"), tmp_path / "llama")


def save(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def drop_weights(file, word):
    weights = {name: weight for name, weight in load_file(file).items() if word not in name}
    save_file(weights, file, {"format": "pt"})


def assert_scores_as(model, name, **options):
    expected = reference.own_nll(model, [tiny.tokenizer()(TEXT).input_ids])
    assert reference.our_nll(ppl.Scorer(name, device="cpu", **options), TEXT) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "llama", "gemma3", "llava"])
def test_a_folder_scores_as_the_model_that_was_saved(model_type, tmp_path):
    model = architectures.build(model_type)
    assert_scores_as(model, save(model, tmp_path))


@pytest.mark.parametrize(("dtype", "expected"), [(None, "float32"), ("fp16", "float16")])
def test_the_dtype_on_a_cpu_is_float32_unless_chosen(dtype, expected, tmp_path):
    save(tiny.model().bfloat16(), tmp_path)
    assert f"dtype={expected} " in ppl.perplexity(tmp_path, TEXT, device="cpu", dtype=dtype).signature


def test_a_config_that_asks_for_tuples_is_scored(folder):
    edit(folder / "config.json", return_dict=False)
    assert_scores_as(architectures.build("llama"), folder)


def test_a_device_map_can_leave_the_head_on_disk(folder):
    scorer = ppl.Scorer(folder, device_map={"model": "cpu", "lm_head": "disk"}, dtype="float32")
    assert scorer.model.module.lm_head.weight.is_meta
    assert reference.largest_error(scorer, architectures.build("llama")) < 1e-4


def test_a_tokenizer_can_come_from_elsewhere(folder, tmp_path):
    model, bare = architectures.build("llama", seed=1), tmp_path / "bare"
    model.save_pretrained(bare)
    with pytest.raises(ppl.PplError, match="`tokenizer`"):
        ppl.perplexity(bare, TEXT)
    assert reference.largest_error(ppl.Scorer(bare, device="cpu"), model) < 1e-4
    assert_scores_as(model, bare, tokenizer=folder)


def test_a_revision_chooses_the_weights_and_the_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (revision, size) in enumerate({"main": 280, "early": 320}.items()):
        (repository / "refs" / revision).write_text(str(seed) * 40)
        tiny.save(repository / "snapshots" / (str(seed) * 40), seed, size, context=256)
    assert_scores_as(tiny.model(seed=1, context=256), "someone/tiny", revision="early")
    with pytest.raises(ppl.PplError, match="Check the name and the revision"):
        ppl.Scorer("someone/tiny", revision="late")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("nobody/nothing", "Check the name"),
        ("./nothing", "no such folder"),
        ("empty", "no config.json"),
        ("llama/model.safetensors", "Name the folder"),
    ],
)
def test_an_unknown_model_gets_one_line_that_names_it(name, advice, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "empty").mkdir()
    with pytest.raises(ppl.PplError, match=advice) as caught:
        ppl.Scorer(name)
    assert f'"{name}"' in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("word", ["lm_head", "layers.1.mlp"])
def test_a_checkpoint_that_lacks_weights_is_refused(word, folder):
    drop_weights(folder / "model.safetensors", word)
    with pytest.raises(ppl.PplError, match=f"lacks .*{word}"):
        ppl.Scorer(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 400}, "shapes"),
        ({"quantization_config": {"quant_method": "novel"}}, "quantized with novel"),
        ({"model_type": "novel"}, "novel"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(settings, message, folder):
    edit(folder / "config.json", **settings)
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(folder)


def test_a_truncated_checkpoint_is_refused(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ppl.PplError, match="Cannot load the model"):
        ppl.Scorer(folder)


def test_unused_weights_are_warned_of(folder):
    edit(folder / "config.json", num_hidden_layers=1)
    with pytest.warns(ppl.PplWarning, match="does not use, such as model.layers.1"):
        ppl.Scorer(folder)


@pytest.mark.parametrize(("device", "message"), [("abacus", "Unknown device"), ("cuda:99", "has no device")])
def test_a_device_that_is_not_there_is_refused(device, message, folder):
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(folder, device=device)


def save_adapter(base, folder, prompt=False, vocabulary=None, targets=("v_proj", "lm_head")):
    peft = pytest.importorskip("peft")
    model = architectures.build("llama")
    model.name_or_path = model.config._name_or_path = str(base)
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3) if prompt else lora
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder, save_embedding_layers=bool(vocabulary))
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prompt": True},
        {"vocabulary": 330, "targets": ["v_proj"]},
        {"vocabulary": 330, "targets": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_an_adapters_folder_brings_its_base_and_tokenizer(settings, folder, tmp_path):
    assert_scores_as(save_adapter(folder, tmp_path / "adapter", **settings), tmp_path / "adapter")


def test_an_adapter_that_lacks_the_embeddings_of_its_added_tokens_is_refused(folder, tmp_path):
    save_adapter(folder, tmp_path / "adapter", vocabulary=330)
    drop_weights(tmp_path / "adapter" / "adapter_model.safetensors", "embed_tokens")
    with pytest.raises(ppl.PplError, match="shapes"):
        ppl.Scorer(tmp_path / "adapter")


def test_an_adapters_own_tokenizer_comes_first(folder, tmp_path):
    model = save_adapter(folder, tmp_path / "adapter")
    tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    tiny.tokenizer(280).save_pretrained(folder)
    assert_scores_as(model, tmp_path / "adapter")


ADAPTER_FAULTS = {
    "lacks weights": lambda base, adapter: drop_weights(adapter / "adapter_model.safetensors", "lora_B"),
    "base model .* no such folder": lambda base, adapter: shutil.rmtree(base),
    "both an adapter and a whole model": lambda base, adapter: shutil.copy(
        base / "model.safetensors", adapter
    ),
    "needs a causal": lambda base, adapter: edit(adapter / "adapter_config.json", task_type="SEQ_CLS"),
    "names no base": lambda base, adapter: edit(
        adapter / "adapter_config.json", base_model_name_or_path=None
    ),
}


@pytest.mark.parametrize("message", ADAPTER_FAULTS)
def test_an_adapter_that_cannot_be_trusted_is_refused(message, folder, tmp_path):
    save_adapter(folder, tmp_path / "adapter")
    ADAPTER_FAULTS[message](folder, tmp_path / "adapter")
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(tmp_path / "adapter")


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_gguf_file_scores_as_the_weights_that_it_holds(kind, tmp_path):
    pytest.importorskip("gguf")
    model = gguf_file.write(tmp_path / "tiny.gguf", kind)
    assert_scores_as(model, tmp_path / "tiny.gguf", bos="never")


def test_a_missing_gguf_file_is_named(tmp_path):
    pytest.importorskip("gguf")
    with pytest.raises(ppl.PplError, match=r"no file .*absent\.gguf"):
        ppl.Scorer(tmp_path / "absent.gguf")


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({witness!r}).touch()

class HalvedConfig(LlamaConfig):
    model_type = "halved"

class Halved(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits / 2
        return output
"""


def test_a_models_own_code_runs_only_when_asked_and_never_prompts(folder, tmp_path, monkeypatch):
    witness = tmp_path / "ran"
    (folder / "halved.py").write_text(OWN_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "halved.HalvedConfig", "AutoModelForCausalLM": "halved.Halved"}
    edit(folder / "config.json", model_type="halved", auto_map=classes)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("asked at the terminal"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    with pytest.raises(ppl.PplError, match="`trust_remote_code=True`"):
        ppl.Scorer(folder)
    for word in ("no", "False"):
        with pytest.raises(ppl.PplError, match="True or False"):
            ppl.Scorer(folder, trust_remote_code=word)
        with pytest.raises(ppl.PplError, match="True or False"):
            ppl.Scorer(tiny.model(), folder, trust_remote_code=word)
    assert ppl.perplexity(tiny.model(), TEXT, tokenizer=folder).tokens
    assert not witness.exists()

    halved = architectures.build("llama")
    halved.lm_head.weight.data /= 2
    assert_scores_as(halved, folder, trust_remote_code=True)
    assert witness.exists()
