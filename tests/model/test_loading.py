"""Folders, adapters and a model's own code."""

import json
import shutil
import warnings
from base64 import b64encode
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

import ppl
from tests import tiny
from tests.model import architectures, reference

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
    assert scorer.engine.module.lm_head.weight.is_meta
    assert reference.largest_error(scorer, architectures.build("llama")) < 1e-4


def test_a_tokenizer_can_come_from_elsewhere(folder, tmp_path):
    model, bare = architectures.build("llama", seed=1), tmp_path / "bare"
    model.save_pretrained(bare)
    with pytest.raises(ppl.PplError, match="`tokenizer`"):
        ppl.perplexity(bare, TEXT)
    assert reference.largest_error(ppl.Scorer(bare, device="cpu"), model) < 1e-4
    assert_scores_as(model, bare, tokenizer=folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the folder in which a revision of someone/tiny lies in the hub's cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)

    def snapshot(revision):
        commit = revision.encode().hex().ljust(40, "0")
        (repository / "refs" / revision).write_text(commit)
        return repository / "snapshots" / commit

    return snapshot


def test_a_revision_chooses_the_weights_and_the_tokenizer(hub):
    for seed, (revision, size) in enumerate({"main": 280, "early": 320}.items()):
        tiny.save(hub(revision), seed, size, context=256)
    model = tiny.model(seed=1, context=256)
    assert_scores_as(model, "someone/tiny", revision="early")
    assert_scores_as(model, AutoModelForCausalLM.from_pretrained("someone/tiny", revision="early"))
    with pytest.raises(ppl.PplError, match="Check the name and the revision"):
        ppl.Scorer("someone/tiny", revision="late")


def test_a_subfolder_of_a_repository_gives_its_own_weights_and_tokenizer(hub):
    tiny.save(hub("main"), 0, 280, context=256)
    tiny.save(hub("main") / "step-5", 1, context=256)
    model = tiny.model(seed=1, context=256)
    assert_scores_as(model, "someone/tiny/step-5")
    assert_scores_as(model, AutoModelForCausalLM.from_pretrained("someone/tiny", subfolder="step-5"))


def test_a_live_model_that_could_have_either_of_two_tokenizers_asks_for_its_own(folder):
    model = architectures.build("llama", seed=1)
    save(model, folder / "step-5")
    live = AutoModelForCausalLM.from_pretrained(folder, subfolder="step-5")
    assert_scores_as(model, live)
    tiny.tokenizer(280).save_pretrained(folder)
    with pytest.raises(ppl.PplError, match=r"different tokenizers.*`tokenizer`"):
        ppl.perplexity(live, TEXT)
    assert_scores_as(model, live, tokenizer=folder / "step-5")


def test_a_tilde_is_the_home_folder(folder, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(folder.parent))
    assert_scores_as(architectures.build("llama"), "~/llama", tokenizer="~/llama")


def test_a_gated_repository_says_to_log_in(monkeypatch):
    def refuse(*_, **__):
        # Its constructor takes a response of the HTTP library, which differs from version to version.
        error = huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)
        raise error

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(ppl.PplError, match=r"gated.*hf auth login"):
        ppl.Scorer("someone/gated")


def test_a_file_that_its_folder_would_not_load_is_not_traded_for_that_folder(folder):
    shutil.copy(folder / "model.safetensors", folder / "model-pruned.safetensors")
    with pytest.raises(ppl.PplError, match="not the one that its folder is loaded from"):
        ppl.Scorer(folder / "model-pruned.safetensors")


def test_the_remedies_for_a_live_models_dtype_give_one_figure(folder):
    with pytest.raises(ppl.PplError, match=r"name, or load it again .* from_pretrained"):
        ppl.Scorer(AutoModelForCausalLM.from_pretrained(folder), dtype="bfloat16")
    again = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    assert ppl.perplexity(again, TEXT).nll == ppl.perplexity(folder, TEXT, dtype="bfloat16", device="cpu").nll


def test_an_unknown_quantization_of_the_language_model_alone_is_refused(tmp_path):
    save(architectures.build("gemma3"), tmp_path)
    inner = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit(tmp_path / "config.json", text_config=inner | {"quantization_config": {"quant_method": "novel"}})
    with pytest.raises(ppl.PplError, match="quantized with novel"):
        ppl.Scorer(tmp_path)


def test_a_live_model_whose_quantization_transformers_skipped_is_refused(folder):
    edit(folder / "config.json", quantization_config={"quant_method": "novel"})
    with pytest.raises(ppl.PplError, match="quantized with novel, but it has only plain layers"):
        ppl.Scorer(AutoModelForCausalLM.from_pretrained(folder))


def test_a_tekken_file_begins_each_text_with_its_bos(tmp_path):
    model, specials = architectures.build("mistral"), ["<unk>", "<s>", "</s>"]
    model.save_pretrained(tmp_path)
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 259, "default_num_special_tokens": 3},
        "vocab": [{"rank": byte, "token_bytes": b64encode(bytes([byte])).decode()} for byte in range(256)],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(specials)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    expected = reference.own_nll(model, [[1, *(3 + byte for byte in b"the river")]])
    assert reference.our_nll(ppl.Scorer(tmp_path), "the river") == pytest.approx(expected, abs=1e-4)


def test_a_tekken_file_gives_the_ids_of_mistral_common(tmp_path):
    library = pytest.importorskip("mistral_common")
    from transformers import AutoTokenizer

    model = architectures.build("mistral", vocab_size=131072)
    model.save_pretrained(tmp_path)
    shutil.copy(Path(library.__file__).parent / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.own_nll(model, [theirs.encode(TEXT)])
    for scorer in (ppl.Scorer(tmp_path), ppl.Scorer(model, theirs)):
        assert reference.our_nll(scorer, TEXT) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("nobody/nothing", "Check the name"),
        ("nobody/nothing-GGUF", "owner/repository/file.gguf"),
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
    with pytest.raises(ppl.PplError, match="damaged or cut short"):
        ppl.Scorer(folder)


@pytest.mark.parametrize(
    ("key", "is_refused"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale", True),
        ("model.layers.1.self_attn.k_scale", True),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", True),
        ("lm_head.bias", True),
        ("vision_tower.layers.0.mlp.up_proj.weight_scale", False),
        ("mtp.layers.0.mlp.up_proj.weight", False),
    ],
)
def test_a_tensor_that_a_layer_would_ignore_is_refused(folder, key, is_refused):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(file) | {key: torch.ones(1)}, file)
    with pytest.raises(ppl.PplError) if is_refused else nullcontext() as refusal:
        result = ppl.perplexity(folder, "the river")
    assert key in (str(refusal.value) if is_refused else result.warnings[0])


@pytest.mark.parametrize(
    "key", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.embed_positions.weights"]
)
def test_a_table_that_the_model_works_out_itself_is_not_warned_of(folder, key):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(file) | {key: torch.ones(1)}, file)
    assert not any(key in warning for warning in ppl.perplexity(folder, "the river").warnings)


def test_unused_weights_are_warned_of(folder):
    edit(folder / "config.json", num_hidden_layers=1)
    with pytest.warns(ppl.PplWarning, match="does not use, such as model.layers.1"):
        ppl.Scorer(folder)


@pytest.mark.parametrize(("device", "message"), [("abacus", "Unknown device"), ("cuda:99", "has no device")])
def test_a_device_that_is_not_there_is_refused(device, message, folder):
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(folder, device=device)


def save_adapter(
    base, folder, prompt=False, vocabulary=None, targets=("v_proj", "lm_head"), model=None, whole=True, **lora
):
    """`whole` saves a grown embedding and head whole."""
    peft = pytest.importorskip("peft")
    model = model or architectures.build("llama")
    model.name_or_path = model.config._name_or_path = str(base)
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False, **lora
    )
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3) if prompt else lora
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder, save_embedding_layers=bool(vocabulary) and whole)
    return model


def added_tokens(*layers, **settings):
    indices = {layer: [320, 321] for layer in layers} or [320, 321]
    return {"vocabulary": 322, "targets": ["v_proj"], "trainable_token_indices": indices} | settings


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prompt": True},
        {"vocabulary": 330, "targets": ["v_proj"]},
        {"vocabulary": 330, "targets": ["embed_tokens", "lm_head"]},
        added_tokens(),
        added_tokens("embed_tokens", "lm_head", whole=False),
    ],
    ids=str,
)
def test_an_adapters_folder_brings_its_base_and_tokenizer(settings, folder, tmp_path):
    model = save_adapter(folder, tmp_path / "adapter", **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?!The loss is above)", ppl.PplWarning)
        assert_scores_as(model, tmp_path / "adapter")


@pytest.mark.filterwarnings("error:.*match no layer")
@pytest.mark.parametrize("whole", [False, True])
def test_added_tokens_are_trained_in_a_tied_head_too(whole, tmp_path):
    base = architectures.build("llama")
    base.config.tie_word_embeddings = True
    base.tie_weights()
    save(base, tmp_path / "base")
    model = save_adapter(tmp_path / "base", tmp_path / "adapter", model=base, **added_tokens(whole=whole))
    assert_scores_as(model, tmp_path / "adapter")


def test_added_tokens_whose_rows_of_the_head_were_not_saved_are_refused(folder, tmp_path):
    save_adapter(folder, tmp_path / "adapter", **added_tokens(whole=False))
    with pytest.raises(ppl.PplError, match="save_embedding_layers=True"):
        ppl.Scorer(tmp_path / "adapter")


def test_an_adapter_that_overwrites_its_bases_weights_is_compared_with_the_base_as_saved(folder, tmp_path):
    changed = architectures.build("llama")
    changed.lm_head.weight.data /= 2
    save_adapter(folder, tmp_path / "adapter", model=changed, vocabulary=320)
    found = ppl.compare(folder, tmp_path / "adapter", TEXT)
    assert found.base.nll == pytest.approx(ppl.perplexity(folder, TEXT).nll, rel=1e-6)


def test_an_adapter_trained_on_a_multimodal_class_is_put_on_that_class(tmp_path):
    config = architectures.tiny_config(CONFIG_MAPPING["qwen3_5"])
    base = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    save(base, tmp_path / "base")
    model = save_adapter(tmp_path / "base", tmp_path / "adapter", model=base, targets=["down_proj"])
    assert_scores_as(model, tmp_path / "adapter")


def test_adapter_weights_that_match_no_layer_are_refused(folder, tmp_path):
    save_adapter(folder, tmp_path / "adapter", targets=["q_proj", "v_proj"])
    edit(tmp_path / "adapter" / "adapter_config.json", target_modules=["v_proj"])
    with pytest.raises(ppl.PplError, match=r"match no layer.*q_proj"):
        ppl.Scorer(tmp_path / "adapter")


def test_an_activated_lora_is_refused_saved_or_live(folder, tmp_path):
    live = save_adapter(folder, tmp_path / "adapter", alora_invocation_tokens=[300, 301])
    for model in (live, tmp_path / "adapter"):
        with pytest.raises(ppl.PplError, match="aLoRA"):
            ppl.Scorer(model)


@pytest.mark.parametrize("saved_base", ["/no/such/folder", None])
def test_a_base_that_is_gone_is_named_or_taken_from_the_comparison(saved_base, folder, tmp_path):
    adapter = tmp_path / "adapter"
    model = save_adapter(folder, adapter)
    edit(adapter / "adapter_config.json", base_model_name_or_path=saved_base)
    with pytest.raises(ppl.PplError, match="`base_model`"):
        ppl.Scorer(adapter)
    assert_scores_as(model, adapter, base_model=folder)

    ids, another = [tiny.tokenizer()(TEXT).input_ids], architectures.build("llama", seed=1)
    bare, adapted, other = (
        reference.own_nll(each, ids).sum() for each in (architectures.build("llama"), model, another)
    )
    found = ppl.compare(folder, adapter, TEXT)
    assert (found.base.nll, found.other.nll) == pytest.approx((bare, adapted), rel=1e-5)
    found = ppl.compare(save(another, tmp_path / "another"), adapter, TEXT, base_model=folder)
    assert (found.base.nll, found.other.nll) == pytest.approx((other, adapted), rel=1e-5)


def test_a_base_for_what_is_no_saved_adapter_is_refused(folder):
    for model in (folder, tiny.model()):
        with pytest.raises(ppl.PplError, match="`base_model` is for"):
            ppl.Scorer(model, base_model=folder)
    with pytest.raises(ppl.PplError, match="`base_model` is for"):
        ppl.compare(folder, folder, TEXT, base_model=folder)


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
    "not its base's.*`base_model`": lambda base, adapter: save(
        architectures.build("llama", hidden_size=32), base
    ),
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


def test_the_size_is_that_of_the_shards_that_the_index_names(tmp_path):
    tiny.model().save_pretrained(tmp_path, max_shard_size="20KB")
    shards, index = sorted(tmp_path.glob("*.safetensors")), tmp_path / "model.safetensors.index.json"
    size = sum(shard.stat().st_size for shard in shards)
    # As Qwen3.5 names its own. The files of the usual names stay behind, unused.
    for shard in shards:
        shutil.copy(shard, tmp_path / shard.name.replace("model-", "model.safetensors-"))
    index.write_text(index.read_text().replace('"model-', '"model.safetensors-'))
    shards[0].unlink()
    assert ppl.perplexity(tmp_path, [[5, 6, 7]]).model_bytes == size
