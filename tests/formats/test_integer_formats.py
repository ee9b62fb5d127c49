"""GPTQ, AWQ and MLX, against files that their own tools wrote and what those tools computed from them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import ppl
from ppl.checkpoints.locating import Checkpoint
from ppl.model.formats import read_quantized
from ppl.model.formats.bits import unpack
from tests.formats.make_integer_fixtures import FIXTURES, IDS, probe
from tests.model import reference

LABELS = {
    "gptq-desc-act": "GPTQ W4/8A16",
    "gptq-v2-mixed": "GPTQ W2/3/4/8A16",
    "gptq-mixed": "GPTQ W2/3/4/8A16",
    "gptq-int16-experts": "GPTQ W4A16",
    "gptq-embedding": "GPTQ W4/8A16",
    "gptq-gpt2": "GPTQ W4A16",
    "awq-gemm": "AWQ W4A16",
    "awq-gemv": "AWQ W4A16",
    "awq-scaled-gelu": "AWQ W4A16",
    "auto-round-symmetric": "GPTQ W4/8A16",
    "auto-round-asymmetric": "GPTQ W2A16",
    "auto-round-awq": "AWQ W4A16",
    "mlx-mixed-tied": "MLX W2/3/4/5/6/8A16",
    "mlx-experts": "MLX W4A16",
    "mlx-unquantized-hybrid": None,
    "mlx-deepseek_v3": "MLX W4A16",
    "mlx-gpt_oss": "MLX W4/8A16",
    "mlx-granitemoe": "MLX W4/8A16",
    "mlx-qwen3_5_moe": "MLX W4/8A16",
    "awq-gptqmodel": "AWQ W4A16",
    "mlx-mxfp4": "MLX MXFP4 W4A16",
    "mlx-nvfp4": "MLX NVFP4 W4A16",
    "mlx-mxfp8": "MLX MXFP8 W8A16",
}
DECODED = [
    name
    for name in LABELS
    if name.startswith(("gptq", "awq")) and name not in ("gptq-embedding", "awq-gptqmodel")
]
CPU = torch.device("cpu")


def read(folder):
    return read_quantized(Checkpoint(str(folder)), AutoConfig.from_pretrained(folder), True)


def assert_scores_as_its_tool(folder, **options):
    nll = reference.our_nll(ppl.Scorer(folder, device="cpu", **options), [IDS])
    # MLX ran in float32. The other tools' layers compute only in float16.
    tolerance = 1e-4 if folder.name.startswith("mlx") else 1e-2
    assert nll == pytest.approx(load_file(folder / "expected.safetensors")["nll"].numpy(), abs=tolerance)


@pytest.fixture
def edited(tmp_path):
    """Makes a copy of a fixture, with changes to its config, its quantization settings or its tensors."""

    def edit(name, settings=None, tensors=None, **changes):
        folder = shutil.copytree(FIXTURES / name, tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        for key in {"quantization", "quantization_config"} & set(config):
            config[key] |= settings or {}
        (folder / "config.json").write_text(json.dumps(config | changes))
        if tensors:
            merged = load_file(FIXTURES / name / "model.safetensors") | tensors
            save_file(
                {key: each for key, each in merged.items() if each is not None}, folder / "model.safetensors"
            )
        return folder

    return edit


@pytest.mark.parametrize("name", [name for name in LABELS if name != "awq-gemv"])
def test_each_token_scores_as_in_the_tools_own_forward_pass(name):
    assert_scores_as_its_tool(FIXTURES / name)


@pytest.mark.parametrize("name", DECODED)
def test_weights_decode_as_in_their_own_tool(name):
    weights, expected = read(FIXTURES / name).by_name, load_file(FIXTURES / name / "expected.safetensors")
    assert set(expected) - {"nll"}
    for key in set(expected) - {"nll"}:
        values = weights[key].read(CPU)
        values = values.T if name == "gptq-gpt2" else values
        # GEMV's expected weights were rounded to float16.
        torch.testing.assert_close(
            probe(values), expected[key], rtol=0, atol=2e-3 if "gemv" in name else 1e-5
        )


@pytest.mark.parametrize("name", LABELS)
def test_weights_are_the_same_in_steps_and_by_rows(name, monkeypatch):
    saved, rows = read(FIXTURES / name), torch.tensor([1, 0, 1])
    assert saved.quantization == LABELS[name]
    whole = {key: weight.read(CPU) for key, weight in saved.by_name.items() if weight.shape[0] > 1}
    monkeypatch.setattr("ppl.model.weights._CPU_STEP_VALUES", 700)
    for key, values in whole.items():
        weight = saved.by_name[key]
        assert values.shape == weight.shape
        assert weight.decode is None or values.dtype == torch.float32 or "conv" in key
        assert torch.equal(weight.fetched().read(CPU), values)
        assert torch.equal(weight.read(CPU, rows), values[rows])


@pytest.mark.parametrize("bits", range(1, 9))
def test_integers_unpack_across_the_ends_of_words(bits):
    codes = [(at * 37 + at // 3) % (1 << bits) for at in range(64)]
    stream = sum(code << at * bits for at, code in enumerate(codes)).to_bytes(8 * bits, "little")
    assert unpack(torch.frombuffer(bytearray(stream), dtype=torch.int32), bits).tolist() == codes


def test_the_result_names_the_format_and_counts_its_bits():
    result = ppl.perplexity(FIXTURES / "mlx-experts", [IDS])
    assert result.quantization == "MLX W4A16"
    assert 5 < result.bits_per_weight < 5.2


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-desc-act", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("gptq-v2-mixed", None, None),
        ("awq-gemm", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_are_found_in_a_file_of_their_own(edited, name, file, settings):
    folder = edited(name)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    if file:
        (folder / file).write_text(json.dumps(settings))
    assert_scores_as_its_tool(folder)


def test_a_bias_of_zeros_is_dropped_only_where_the_model_has_none(edited):
    key = "model.layers.0.self_attn.q_proj.bias"
    assert_scores_as_its_tool(edited("gptq-desc-act", tensors={key: torch.zeros(64)}))
    assert key in read(edited("awq-scaled-gelu", tensors={key: torch.zeros(64)})).by_name


def test_a_head_that_was_quantized_apart_is_not_tied(edited):
    assert_scores_as_its_tool(edited("gptq-desc-act", tie_word_embeddings=True))


def test_declared_activations_are_left_alone_only_on_request(edited):
    folder = edited("auto-round-symmetric", {"act_bits": 8})
    with pytest.raises(ppl.PplError, match="GPTQ format with quantized activations"):
        ppl.Scorer(folder)
    assert_scores_as_its_tool(folder, quantize_activations=False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-mixed", {"settings": {"checkpoint_format": "marlin"}}, "GPTQ .* marlin layout"),
        ("gptq-mixed", {"settings": {"checkpoint_format": "gptq_p"}}, "GPTQ .* gptq_p layout"),
        ("gptq-mixed", {"settings": {"rotation": "hadamard"}}, 'GPTQ .* "rotation"'),
        ("gptq-mixed", {"settings": {"adapter": {"rank": 8}}}, 'GPTQ .* "adapter"'),
        ("gptq-desc-act", {"tensors": {"lm_head.g_idx": None}}, "GPTQ .* no g_idx"),
        ("gptq-desc-act", {"tensors": {"lm_head.qzeros": None}}, "GPTQ .* no zero points"),
        ("gptq-desc-act", {"tensors": {"lm_head.lora_A": torch.ones(2)}}, "lm_head.lora_A"),
        ("auto-round-symmetric", {"settings": {"data_type": "mx_fp"}}, "data type mx_fp"),
        ("awq-gemm", {"settings": {"version": "gemv_fast"}}, "AWQ .* gemv_fast layout"),
        ("awq-gemm", {"settings": {"group_size": 128}}, "AWQ .* group size"),
        ("mlx-experts", {"settings": {"mode": "novel"}}, "MLX .* mode novel"),
        ("mlx-experts", {"settings": {"bits": 8}}, "MLX .* do not fit its settings"),
        ("mlx-mxfp8", {"quantize_activations": True}, "MLX .* quantized activations"),
        ("mlx-mxfp8", {"model_type": "granitemoeshared"}, "MLX .* granitemoeshared model"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(edited, name, changes, message):
    with pytest.raises(ppl.PplError, match=message):
        ppl.Scorer(edited(name, **changes))
