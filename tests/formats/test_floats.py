"""FP8, NVFP4, MXFP4 and compressed-tensors checkpoints score as the tools that wrote them do, or are refused."""

import hashlib
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig

import ppl
from ppl.checkpoints.locating import Checkpoint
from ppl.model import shortcuts
from ppl.model.formats import read_quantized
from ppl.model.formats.activations import Quantizer
from ppl.model.formats.numbers import FP4, FP8
from tests.formats.float_files import FOLDER, changed, expected
from tests.model import reference

CPU = torch.device("cpu")
LAYER = "model.layers.0."
APPLIED = {
    "ct-fp8-blocks": "FP8 W8A8, FP8 KV cache",
    "ct-fp8-kv": "FP8 W8A8, FP8 KV cache",
    "ct-fp8-mixtral": "FP8 W8A8",
    "ct-frozen": "FP8 W8A8, INT3 W3A16, INT4 W4A16, INT8 W8A8",
    "ct-g_idx": "INT4 W4A16",
    "ct-hadamard": "INT4 W4A16, Hadamard rotations",
    "ct-int4-experts": "INT4 W4A16",
    "ct-mixed": "FP8 W8A8, INT3 W3A16, INT4 W4A16, INT8 W8A8",
    "ct-mxfp4": "MXFP4 W4A4",
    "ct-mxfp8": "MXFP8 W8A8",
    "ct-nvfp4-experts": "NVFP4 W4A4",
    "ct-random-hadamard": "FP8 W8A8, Hadamard rotations",
    "ct-stacked-int4": "INT4 W4A16",
    "ct-stacked-nvfp4": "NVFP4 W4A4",
    "fp8-blocks-experts": "FP8 W8A8",
    "fp8-ue8m0-experts": "FP8 W8A8",
    "modelopt-fp8-blocks": "FP8 W8A16",
    "modelopt-fp8-channels": "FP8 W8A8",
    "modelopt-fp8-fused": "FP8 W8A8",
    "modelopt-fp8-kv": "FP8 W8A8, FP8 KV cache",
    "modelopt-mixed-experts": "FP8 W8A8, NVFP4 W4A4",
    "modelopt-nvfp4-awq": "NVFP4 W4A4",
    "modelopt-nvfp4-fused": "NVFP4 W4A4",
    "modelopt-nvfp4-llama4": "NVFP4 W4A4",
    "mxfp4-gpt-oss": "MXFP4 W4A16",
}
IDS = expected("ct-fp8-kv")["ids"]


def losses(folder, **options):
    return reference.our_nll(ppl.Scorer(folder, **options), [IDS])


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-5)


def weights_of(folder):
    return read_quantized(Checkpoint(str(folder)), AutoConfig.from_pretrained(folder), True).by_name


@pytest.mark.parametrize("name", APPLIED)
def test_each_loss_is_the_tools_own(name):
    scorer = ppl.Scorer(FOLDER / name)
    result, scores = reference.recorded_tokens(scorer.run, [IDS])
    assert_close(scores.of_model(0)["nll"], expected(name)["whole"])
    assert result.quantization == APPLIED[name]


@pytest.mark.parametrize("name", APPLIED)
def test_the_weights_can_be_scored_alone(name):
    assert_close(losses(FOLDER / name, quantize_activations=False), expected(name)["weights_alone"])


@pytest.mark.parametrize("name", APPLIED)
def test_weights_are_the_tools_to_the_last_bit_and_any_rows_can_be_read(name):
    digests = set()
    for weight in weights_of(FOLDER / name).values():
        dense = weight.read(CPU)
        assert (dense.dtype, dense.shape) == (torch.float32, weight.shape)
        digests.add(hashlib.sha256((dense + 0.0).numpy().tobytes()).hexdigest()[:16])
        for rows in (slice(1, 27), torch.tensor([len(dense) - 1, 0, 1])):
            assert torch.equal(weight.read(CPU, rows), dense[rows])
            assert torch.equal(weight.fetched().read(CPU, rows), dense[rows])
    assert digests >= set(expected(name)["digests"])


def test_rounding_is_to_the_nearest_and_ties_go_to_even():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float().nan_to_num()
    assert torch.equal(FP8.round(values), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -9])
    assert FP4.round(ties).tolist() == [0, 1, 1, 2, 2, 4, 4, -6]


@pytest.mark.parametrize("rule", ["largest", "range", "fp8", "ue8m0", "mx"])
def test_a_token_of_zeros_stays_zero_in_groups_that_do_not_divide_it(rule):
    assert torch.equal(Quantizer(FP8, rule, 16)(torch.zeros(2, 40)), torch.zeros(2, 40))


@pytest.mark.parametrize("name", ["ct-fp8-blocks", "ct-nvfp4-experts", "fp8-blocks-experts"])
def test_rounded_activations_get_the_same_shapes_and_kernels_whatever_else_is_scored(name, monkeypatch):
    monkeypatch.setattr(shortcuts, "LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(shortcuts, "Shortcuts", mock.Mock(side_effect=AssertionError))
    scorer = ppl.Scorer(FOLDER / name)
    with reference.body_inputs(scorer.engine.module) as shapes:
        together = reference.our_nll(scorer, [IDS, IDS[::-1], IDS[5:9]])
    assert sorted(shapes) == [(1, 3), (1, 23), (1, 23)]
    assert_close(together[:23], expected(name)["whole"])


def test_weights_alone_are_scored_in_batches():
    assert ppl.Scorer(FOLDER / "ct-fp8-kv", quantize_activations=False).engine.can_batch


def test_a_real_kv_cache_is_quantized_too():
    model, ids = ppl.Scorer(FOLDER / "ct-fp8-kv").engine.module, torch.tensor([IDS])
    with torch.no_grad():
        cache = model(ids[:, :10], use_cache=True).past_key_values
        logits = model(ids[:, 10:-1], past_key_values=cache).logits[0]
    assert_close(-logits.log_softmax(-1)[range(13), IDS[11:]], expected("ct-fp8-kv")["whole"][10:])


def test_modelopt_may_be_named_in_either_file_alone(tmp_path):
    name, wanted = "modelopt-fp8-kv", expected("modelopt-fp8-kv")["whole"]
    assert_close(losses(changed(name, tmp_path / "config", settings=lambda _: None)), wanted)
    folder = changed(name, tmp_path / "own")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(losses(folder), wanted)


@pytest.mark.parametrize(
    ("name", "declared", "shape"),
    [
        ("ct-fp8-kv", {"quant_method": "fp8", "activation_scheme": "static"}, ()),
        ("modelopt-fp8-channels", {"quant_method": "fp8", "activation_scheme": "dynamic"}, (-1,)),
        ("modelopt-fp8-channels", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (-1, 1)),
    ],
)
def test_autofp8_and_fbgemm_score_as_the_same_tensors_in_another_format(name, declared, shape, tmp_path):
    def declare(settings):
        settings.clear()
        settings.update(declared)

    def reshape(tensors):
        tensors.update({key: it.reshape(shape) for key, it in tensors.items() if key.endswith("_scale")})

    assert_close(losses(changed(name, tmp_path, declare, reshape)), expected(name)["whole"])


def test_fbgemm_caps_a_tokens_scale():
    assert Quantizer(FP8, "largest", limit=448)(torch.tensor([1000.0, 17.0])).tolist() == [448, 16]


def test_fp8_experts_may_be_saved_fused(tmp_path):
    def fuse(tensors):
        for end, fused_end in ((".weight", ""), (".weight_scale_inv", "_scale_inv")):
            for fused, parts in {
                "gate_up_proj": ("gate_proj", "up_proj"),
                "down_proj": ("down_proj",),
            }.items():
                experts = [
                    [tensors.pop(f"{LAYER}mlp.experts.{at}.{it}{end}") for it in parts] for at in range(3)
                ]
                tensors[f"{LAYER}mlp.experts.{fused}{fused_end}"] = torch.stack(list(map(torch.cat, experts)))

    name = "fp8-blocks-experts"
    assert_close(losses(changed(name, tmp_path, tensors=fuse)), expected(name)["whole"])


def test_an_fp8_checkpoint_may_hold_fp4_as_deepseek_v4_does(tmp_path):
    def declare(settings):
        settings.clear()
        settings.update(quant_method="fp8", expert_dtype="fp4", weight_block_size=[128, 128])

    def rename(tensors):
        for layer in [key.removesuffix("weight_packed") for key in tensors if key.endswith("weight_packed")]:
            tensors[f"{layer}weight"] = tensors.pop(f"{layer}weight_packed").view(torch.int8)
            tensors[f"{layer}scale"] = tensors.pop(f"{layer}weight_scale").view(torch.float8_e8m0fnu)

    folder = changed("ct-mxfp4", tmp_path, declare, rename)
    assert_close(losses(folder, quantize_activations=False), expected("ct-mxfp4")["weights_alone"])


def test_a_quantized_head_is_not_tied_to_the_embedding(tmp_path):
    config = changed("ct-mxfp4", tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert_close(losses(tmp_path), expected("ct-mxfp4")["whole"])


def declaring(**more):
    return {"settings": lambda settings: settings.update(more)}


def with_inputs(**more):
    return {"settings": lambda it: it["config_groups"]["group_0"]["input_activations"].update(more)}


def rotating(**more):
    return {"settings": lambda it: it["transform_config"]["config_groups"]["v"]["apply"][0].update(more)}


def holding(key, tensor):
    return {"tensors": lambda tensors: tensors.update({LAYER + key: tensor})}


def lacking(key):
    return {"tensors": lambda tensors: tensors.pop(LAYER + key)}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "ct-mixed",
            declaring(sparsity_config={"format": "sparse-24-bitmask"}),
            "compressed-tensors.*sparse-24",
        ),
        ("ct-mixed", declaring(format="marlin-24"), "marlin-24"),
        ("ct-hadamard", rotating(location="k_cache"), "at k_cache"),
        ("ct-hadamard", rotating(ignore=[]), "cannot be applied to lm_head"),
        ("ct-hadamard", lacking("self_attn.q_proj.v_input.weight"), "lacks the matrix"),
        ("ct-int4-experts", lacking("mlp.experts.1.up_proj.weight_zero_point"), "lacks .*zero_point"),
        ("ct-nvfp4-experts", lacking("mlp.experts.1.up_proj.weight_global_scale"), "lacks .*global_scale"),
        ("fp8-blocks-experts", lacking("mlp.experts.1.up_proj.weight_scale_inv"), "fp8.*has no scale"),
        ("fp8-blocks-experts", declaring(weight_block_size=[128, 128]), "has the shape"),
        ("modelopt-nvfp4-awq", declaring(quant_algo="W4A8_AWQ"), "ModelOpt W4A8_AWQ"),
        ("modelopt-nvfp4-awq", holding("mlp.up_proj.svdquant_lora_a", torch.ones(2)), "no known meaning"),
    ],
)
def test_what_cannot_be_applied_is_refused(name, change, message, tmp_path):
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(changed(name, tmp_path, **change), quantize_activations=False)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ct-fp8-kv", with_inputs(dynamic=True), "depend on the batch"),
        ("ct-fp8-kv", holding("self_attn.q_scale", torch.ones(1)), "q_scale"),
        ("ct-fp8-kv", lacking("mlp.up_proj.input_scale"), "lacks"),
        ("ct-fp8-kv", lacking("self_attn.v_scale"), "lacks"),
        (
            "ct-fp8-kv",
            {"tensors": lambda it: [it.pop(f"{LAYER}self_attn.{kv}_scale") for kv in "kv"]},
            "lacks",
        ),
        ("modelopt-fp8-kv", declaring(kv_cache_scheme="NVFP4"), "KV cache is in NVFP4"),
    ],
)
def test_activations_that_cannot_be_quantized_are_refused_with_a_way_out(name, change, message, tmp_path):
    with pytest.raises(ppl.PplError, match=f"{message}.*quantize_activations=False"):
        ppl.Scorer(changed(name, tmp_path, **change))
    assert_close(losses(tmp_path, quantize_activations=False), expected(name)["weights_alone"])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ct-fp8-kv", "self_attn.v_scale"),
        ("modelopt-fp8-kv", "mlp.up_proj.input_scale"),
        ("ct-nvfp4-experts", "mlp.experts.2.down_proj.input_global_scale"),
    ],
)
def test_a_saved_run_knows_the_scales_of_activations(name, key, tmp_path):
    out = tmp_path / "run"
    first = ppl.perplexity(FOLDER / name, [IDS], out=out)
    assert ppl.perplexity(changed(name, tmp_path / "same"), [IDS], out=out).nll == first.nll
    other = changed(name, tmp_path / "other", **holding(key, torch.ones(1)))
    for folder, options in ((other, {}), (FOLDER / name, {"quantize_activations": False})):
        with pytest.raises(ppl.PplError, match="quantiz"):
            ppl.perplexity(folder, [IDS], out=out, **options)


def test_a_plain_checkpoint_costs_no_request_once_the_cache_knows_its_files(tmp_path, monkeypatch):
    commit, repository = "0" * 40, tmp_path / "models--some--model"
    for path in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repository / path).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for name in ("hf_quant_config.json", "model.safetensors.index.json"):
        (repository / ".no_exist" / commit / name).touch()
    shutil.copy(FOLDER / "ct-mixed/model.safetensors", repository / "snapshots" / commit)
    shutil.copy(FOLDER / "ct-mixed/config.json", repository / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with mock.patch("ppl.checkpoints.locating.cached_file") as lookup:
        assert read_quantized(Checkpoint("some/model"), AutoConfig.for_model("llama"), True) is None
    assert not lookup.called


@pytest.mark.parametrize("name", ["ct-g_idx", "ct-random-hadamard", "modelopt-nvfp4-awq", "mxfp4-gpt-oss"])
def test_a_run_can_be_saved_and_read_again(name, tmp_path):
    first, second = (ppl.perplexity(FOLDER / name, [IDS], out=tmp_path / "run") for _ in range(2))
    assert first.nll == second.nll == pytest.approx(sum(expected(name)["whole"]), abs=1e-4)
