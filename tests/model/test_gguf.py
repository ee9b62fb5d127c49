"""GGUF files score as the models that they hold, or are refused."""

import copy
import math
import shutil
import warnings

import huggingface_hub
import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import ppl
from benchmarks.suites import gguf_file, llama_cpp
from ppl.checkpoints.locating import Checkpoint
from ppl.cli.commands import app
from ppl.tokenizing.loading import load_tokenizer
from tests import tiny
from tests.model import architectures, reference
from tests.storage.corpus import watched
from tests.storage.test_released_formats import as_format_1

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("error:(?!The loss is above):ppl.PplWarning")
TOKENIZER, TEXT = tiny.tokenizer(), tiny.prose(25)
ADD_BOS, PRE = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.pre"


def llama(seed=0, **rope):
    model = architectures.build("llama", seed, rope_parameters={"rope_theta": 1e4} | rope)
    # The head's size was fitted to the logits, which depend on the RoPE.
    model.lm_head.weight.data /= model.lm_head.weight.std() * 4
    # Sharp attention, so that positions matter.
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 10
    return model


def write(path, model=None, kind="F32", **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    return gguf_file.write(path, model or llama(), TOKENIZER, kind, **settings)


def assert_scores_as(model, name, **options):
    expected = reference.own_nll(model, [TOKENIZER(TEXT).input_ids])
    assert reference.our_nll(ppl.Scorer(name, device="cpu", **options), TEXT) == pytest.approx(
        expected, abs=2e-4
    )


@pytest.mark.parametrize(
    ("model_type", "kind"), [("qwen2", "F32"), ("qwen2", "Q8_0"), ("llama", "Q4_0"), ("llama", "BF16")]
)
def test_a_gguf_file_scores_as_the_weights_that_it_holds(model_type, kind, tmp_path):
    model = architectures.build(model_type)
    assert_scores_as(model, write(tmp_path / "tiny.gguf", model, kind))


def test_biases_that_the_architecture_usually_lacks_are_applied(tmp_path):
    model = architectures.build("llama", attention_bias=True, mlp_bias=True)
    assert_scores_as(model, write(tmp_path / "tiny.gguf", model))


def test_projections_that_the_converter_joined_are_cut_apart(tmp_path):
    model, joined = architectures.build("qwen2", num_key_value_heads=2), {}
    stored = copy.deepcopy(model)
    for number, layer in enumerate(stored.model.layers):
        parts = [layer.self_attn._modules.pop(f"{part}_proj") for part in "qkv"]
        for kind in ("weight", "bias"):
            joined[f"blk.{number}.attn_qkv.{kind}"] = np.concatenate([getattr(it, kind).data for it in parts])
    assert_scores_as(model, write(tmp_path / "tiny.gguf", stored, tensors=joined))
    joined["blk.0.attn_qkv.bias"] = np.append(joined["blk.0.attn_qkv.bias"], 0)
    with pytest.raises(ppl.PplError, match=r"attn_qkv\.bias"):
        ppl.Scorer(write(tmp_path / "longer.gguf", stored, tensors=joined))


@pytest.mark.parametrize(
    ("kind", "file_type", "named"),
    [("BF16", 32, None), ("Q8_0", None, "Q8_0"), ("Q8_0", 1, "Q8_0"), ("Q5_0", 15, "Q4_K_M")],
)
def test_a_result_names_the_files_type_and_counts_each_stored_bit_once(kind, file_type, named, tmp_path):
    model = architectures.build("qwen2")
    attention = model.model.layers[0].self_attn
    joined = np.concatenate([attention._modules.pop(f"{part}_proj").weight.data for part in "qkv"])
    tensors = {"blk.0.attn_qkv.weight": joined, "blk.0.attn_qkv.bias": np.zeros(len(joined))}
    path = write(tmp_path / "tiny.gguf", model, kind, keys={"general.file_type": file_type}, tensors=tensors)
    stored = gguf.GGUFReader(path).tensors
    result = ppl.perplexity(path, TEXT)
    assert result.quantization == named
    assert result.bits_per_weight == pytest.approx(
        8 * sum(each.n_bytes for each in stored) / sum(each.n_elements for each in stored)
    )


def test_files_of_one_name_each_give_their_own_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = llama(), llama()
    write(tmp_path / "model.gguf", models[0])
    write(tmp_path / "q4" / "model.gguf", models[1], "Q4_0")
    found = ppl.compare("model.gguf", "q4/model.gguf", TEXT)
    expected = [reference.own_nll(model, [TOKENIZER(TEXT).input_ids]).sum() for model in models]
    assert [found.base.nll, found.other.nll] == pytest.approx(expected, rel=1e-5)
    assert found.kl > 0.01


def test_a_model_and_its_gguf_file_are_compared_token_by_token(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "model")
    TOKENIZER.save_pretrained(tmp_path / "model")
    path = write(tmp_path / "model.gguf", model, keys={PRE: "smollm"})
    assert ppl.compare(tmp_path / "model", path, TEXT).kl == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "place"), [({PRE: "smollm"}, "at byte 3 of"), ({ADD_BOS: True}, "in the BOS"), ({}, None)]
)
@pytest.mark.parametrize("verb", ["compare", "leaderboard"])
def test_a_file_whose_tokenizer_gives_other_ids_is_named_and_fails_a_gate(verb, keys, place, tmp_path):
    model = llama()
    path = write(tmp_path / "model.gguf", model, keys=keys)
    model.save_pretrained(tmp_path / "model")
    TOKENIZER.save_pretrained(tmp_path / "model")
    arguments = [verb, str(tmp_path / "model"), str(path), "--text", "the 42 rivers", "--max-kl", "0.01"]
    with warnings.catch_warnings(action="ignore"):
        run = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert run.exit_code == (3 if place else 0)
    assert f"first {place}" in run.stdout if place else "other token ids" not in run.stdout


def llama_3_divisors():
    """Long waves are slowed eightfold, short ones not at all, and those between in proportion."""
    turns = 32 / (2 * math.pi * 1e4 ** (np.arange(8) / 8))
    share = np.clip((turns - 1) / (4 - 1), 0, 1)
    return 1 / (share + (1 - share) / 8)


def scaling(**keys):
    return {"keys": {f"llama.rope.scaling.{name}": value for name, value in keys.items()}}


FROM_32 = {"original_max_position_embeddings": 32}
ROPES = {
    "none": ({}, scaling(type="none", factor=4.0)),
    "llama3": (
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | FROM_32,
        {"tensors": {"rope_freqs.weight": llama_3_divisors()}},
    ),
    "linear": ({"rope_type": "linear", "factor": 4.0}, scaling(type="linear", factor=4.0)),
    "old linear": ({"rope_type": "linear", "factor": 4.0}, {"keys": {"llama.rope.scale_linear": 4.0}}),
    "yarn": (
        {"rope_type": "yarn", "factor": 4.0} | FROM_32,
        scaling(type="yarn", factor=4.0, original_context_length=32),
    ),
}


@pytest.mark.parametrize("name", ROPES)
def test_rope_scaling_is_applied(name, tmp_path):
    rope, settings = ROPES[name]
    scorer = ppl.Scorer(write(tmp_path / "tiny.gguf", **settings))
    assert reference.largest_error(scorer, llama(**rope)) < 2e-4
    assert (reference.largest_error(scorer, llama()) > 0.1) == bool(rope)


def test_yarn_without_truncation_is_applied(tmp_path):
    rope, settings = ROPES["yarn"]
    keys = settings["keys"] | scaling(yarn_truncate=False)["keys"]
    scorer = ppl.Scorer(write(tmp_path / "tiny.gguf", keys=keys))
    assert reference.largest_error(scorer, llama(**rope, truncate=False)) < 2e-4
    assert reference.largest_error(scorer, llama(**rope)) > 0.01


@pytest.mark.skipif(not shutil.which(llama_cpp.PROGRAM), reason="needs llama.cpp")
@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("name", ROPES)
def test_the_figure_is_that_of_llama_perplexity(name, adds_bos, tmp_path):
    settings = ROPES[name][1]
    path = write(
        tmp_path / "tiny.gguf", **settings | {"keys": settings.get("keys", {}) | {ADD_BOS: adds_bos}}
    )
    text = tiny.prose(300)
    (tmp_path / "text").write_bytes(text.encode())
    in_float32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    theirs = llama_cpp.perplexity(path, tmp_path / "text", 64, "-t", "1", *in_float32)
    assert ppl.perplexity(path, text, protocol="llama.cpp", window=64).perplexity == pytest.approx(
        theirs, rel=2e-5
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keys": {"llama.logit_scale": 0.5}}, "llama.logit_scale = 0.5"),
        ({"keys": {"llama.attention.causal": False}}, "causal = False"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "dimension_count = 8"),
        (scaling(type="novel"), "type = novel"),
        (scaling(type="yarn", factor=4.0, yarn_log_multiplier=0.1), "yarn_log_multiplier"),
        ({"tensors": {"blk.0.attn_q.scale": [2.0]}}, "the tensor blk.0.attn_q.scale"),
        ({"keys": {"llama.block_count": 1}}, "the tensor blk.1"),
        ({"keys": {"llama.block_count": 9}}, "lacks the tensor blk"),
        ({"keys": {"llama.feed_forward_length": 8}}, "shapes"),
        ({"keys": {"general.type": "adapter"}}, "is an adapter"),
    ],
)
def test_what_cannot_be_applied_is_refused(settings, message, tmp_path):
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(write(tmp_path / "tiny.gguf", **settings))


PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "ab", "bc", "▁a", *"▁abc"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 7,
    "tokenizer.ggml.scores": [0.0] * 259 + [-2.0, -1.0, -3.0] + [-9.0] * 4,
    "tokenizer.ggml.merges": None,
    "tokenizer.ggml.bos_token_id": 1,
}


def tokenizer_with(keys, folder):
    return load_tokenizer(Checkpoint(str(write(folder / "tiny.gguf", keys=keys)))).hf


@pytest.mark.parametrize(
    ("keys", "adds_bos"),
    [
        ({}, False),
        ({ADD_BOS: True}, True),
        ({PRE: "llama-bpe"}, True),
        ({PRE: "llama-bpe", ADD_BOS: False}, False),
        (SENTENCEPIECE, True),
        (SENTENCEPIECE | {ADD_BOS: False}, False),
        (
            SENTENCEPIECE
            | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["a b"], ADD_BOS: False},
            True,
        ),
    ],
)
def test_a_bos_is_added_where_llama_cpp_adds_one(keys, adds_bos, tmp_path):
    signature = ppl.perplexity(write(tmp_path / "tiny.gguf", keys=keys), "abc cab").signature
    assert f"bos={'window' if adds_bos else 'never'} " in signature


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    tokenizer = tokenizer_with(SENTENCEPIECE, tmp_path)
    assert tokenizer.tokenize("abc é") == ["▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.tokenize(" ab") == ["▁", "▁", "ab"]


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("gpt-2", ["It", "'", "S", "Ġ12345"]),
        ("smollm", ["It", "'", "S", "Ġ", *"12345"]),
        ("qwen2", ["It", "'S", "Ġ", *"12345"]),
        ("llama-bpe", ["It", "'S", "Ġ", "123", "45"]),
        ("deepseek-llm", ["It", "'", "S", "Ġ", "12345"]),
        ("deepseek-v3", ["It", "'S", "Ġ", "123", "45"]),
        ("kimi-k2", ["It'S", "Ġ", "123", "45"]),
        ("gpt-4o", ["It'S", "Ġ", "123", "45"]),
    ],
)
def test_text_is_cut_into_the_words_of_the_named_family(family, words, tmp_path):
    cutter = tokenizer_with({PRE: family}, tmp_path).backend_tokenizer.pre_tokenizer
    assert [word for word, _ in cutter.pre_tokenize_str("It'S 12345")] == words


def test_the_original_tokenizer_serves_a_file_whose_own_is_unknown(tmp_path):
    unknown, unnamed = (write(tmp_path / f"{name}.gguf", keys={PRE: name}) for name in ("novel", None))
    with pytest.raises(ppl.PplError, match=r"novel.*`tokenizer`"):
        ppl.perplexity(unknown, TEXT)
    with pytest.raises(ppl.PplError, match=r"does not say.*`tokenizer`"):
        ppl.perplexity(unnamed, TEXT)
    with pytest.warns(ppl.PplWarning, match="guess.*`tokenizer`"):
        ppl.perplexity(unnamed, TEXT, protocol="llama.cpp", window=8)
    for path in (unknown, unnamed):
        assert_scores_as(llama(), path, tokenizer=TOKENIZER)


def test_a_split_file_is_read_whole_from_any_part_or_its_folder(tmp_path):
    write(tmp_path / "tiny.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) > 2
    (tmp_path / "mmproj-F16.gguf").touch()
    for name in (parts[0], parts[-1], tmp_path):
        assert_scores_as(llama(), name)
    parts[1].unlink()
    with pytest.raises(ppl.PplError, match=f"no file .*{parts[1].name}"):
        ppl.Scorer(parts[0])
    with pytest.raises(ppl.PplError, match=f"split into {len(parts)} files"):
        ppl.Scorer(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_folder_of_several_models_is_refused(tmp_path):
    shutil.copy(write(tmp_path / "a.gguf"), tmp_path / "b.gguf")
    with pytest.raises(ppl.PplError, match=r"2 GGUF models.*a\.gguf"):
        ppl.Scorer(tmp_path)


def test_a_split_file_in_a_folder_of_a_hub_repository_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    folder = write(repository / "snapshots" / ("0" * 40) / "Q8" / "tiny.gguf", split_max_tensors=8).parent
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    assert_scores_as(llama(), f"someone/tiny/Q8/{min(folder.iterdir()).name}")


@pytest.mark.parametrize(("kept", "message"), [(0, "not a .*GGUF"), (500, "cut short"), (-100, "cut short")])
def test_a_truncated_file_is_refused(kept, message, tmp_path):
    path = write(tmp_path / "tiny.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(path)


def test_a_gguf_file_under_another_name_is_recognised(tmp_path):
    (tmp_path / "sha256-5d1f").write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(ppl.PplError, match=r"a name that ends in \.gguf"):
        ppl.Scorer(tmp_path / "sha256-5d1f")


def test_a_missing_gguf_file_is_named(tmp_path):
    with pytest.raises(ppl.PplError, match=r"no file .*absent\.gguf"):
        ppl.Scorer(tmp_path / "absent.gguf")


def saved_in_format_1(path, text, folder):
    """As the release saved a run: transformers loaded the file, and passed over what it had no place for."""
    model, tokenizer = (
        auto.from_pretrained(path.parent, gguf_file=path.name)
        for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    model.name_or_path = str(path)
    result = ppl.perplexity(model, text, tokenizer=tokenizer, out=folder)
    as_format_1(folder)
    return result


def test_a_run_of_format_1_stands_unless_a_correction_changes_it(tmp_path):
    path = write(tmp_path / "tiny.gguf", keys={PRE: "starcoder"})
    result = saved_in_format_1(path, "the river", tmp_path / "same")
    assert watched(ppl.Scorer(path).score, "the river", out=tmp_path / "same") == (result, 0)
    with pytest.warns(ppl.PplWarning, match="earlier version, which skipped"):
        ppl.compare_runs(tmp_path / "same", tmp_path / "same")

    # This family cuts a number into digits, and transformers leaves it whole.
    saved_in_format_1(path, "the 42", tmp_path / "ids")
    with pytest.raises(ppl.PplError, match="other token ids"):
        ppl.perplexity(path, "the 42", out=tmp_path / "ids")

    scaled = write(tmp_path / "scaled.gguf", **ROPES["llama3"][1])
    saved_in_format_1(scaled, "the river", tmp_path / "rope")
    with pytest.raises(ppl.PplError, match=r"rope_type.*earlier version"):
        ppl.perplexity(scaled, "the river", out=tmp_path / "rope")
