"""Quantize tiny models with the formats' own tools, and save what those tools compute from the files.

    python -m tests.formats.make_integer_fixtures {gptqmodel,autoawq,auto_round,mlx} [CASE ...]

Each needs its tool: gptqmodel 7.7.0, autoawq 0.2.9, auto-round 0.16.1, or mlx[cpu] 0.32.5 with mlx-lm 0.32.2.
"""

import json
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

FIXTURES = Path(__file__).parent / "integer_fixtures"
IDS = [(7 * at * at + 3 * at) % 61 + 3 for at in range(24)]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 1,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 1}


def probe(weight):
    """One number for each row, which every value in the row moves. It is far smaller to keep than the weight."""
    return weight.float() @ torch.arange(weight.shape[1]).cos()


def _save_base(folder, model_type="llama", dtype=torch.float16, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
        if parameter.ndim == 2:
            # Groups with no negative value get a zero point of 0, which the first GPTQ format cannot store plainly.
            parameter.data[1:2].abs_()
    model.to(dtype).save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({f"w{at}": at for at in range(64)}, unk_token="w2"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0", pad_token="w1")
    tokenizer.save_pretrained(folder)
    return tokenizer


def _calibration():
    return torch.randint(3, 64, (16, 32), generator=torch.Generator().manual_seed(0))


def keep(folder, name, logits, decoded):
    (target := FIXTURES / name).mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "model.safetensors", "quantize_config.json"):
        if (folder / file).exists():
            shutil.copyfile(folder / file, target / file)
    # The tool's scratch folder says nothing of the format.
    for file in target.glob("*.json"):
        file.write_text(file.read_text().replace(str(folder.parent), "."))
    expected = {f"{layer}.weight": probe(weight) for layer, weight in decoded.items()}
    if logits is not None:
        expected["nll"] = -logits[0, :-1].float().log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    save_file(expected, target / "expected.safetensors")


def gptqmodel(base, out, name, model=None, with_embedding=False, **settings):
    # With fewer, it does not start on a small machine.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.quantization.config import QuantizeEmbed, QuantizeEmbedConfig

    _save_base(base, **model or {})
    # Its other packers compile an extension first.
    common = {"bits": 4, "group_size": 32, "offload_to_disk": False, "device": "cpu", "pack_impl": "original"}
    config = QuantizeConfig(**common | settings)
    quantizer = GPTQModel.load(str(base), config)
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in _calibration().tolist()]
    backend = BACKEND.AWQ_TORCH if name.startswith("awq") else BACKEND.TORCH
    embedding = QuantizeEmbedConfig(QuantizeEmbed.INPUT, embed_only=False) if with_embedding else None
    quantizer.quantize(rows, backend=backend, embed_quant_config=embedding)
    quantizer.save(str(out))
    loaded = GPTQModel.load(str(out), backend=backend, device="cpu", dtype=torch.float16).model
    logits = loaded(torch.tensor([IDS])).logits
    if name.startswith("awq") or with_embedding:
        return keep(out, name, logits, {})
    layers = {name: layer for name, layer in loaded.float().named_modules() if hasattr(layer, "qweight")}
    return keep(out, name, logits, {name: layer.dequantize_weight().T for name, layer in layers.items()})


def autoawq(base, out, name, model=None, version="gemm"):
    import transformers.activations

    # AutoAWQ is no longer kept up with transformers.
    vars(transformers.activations).setdefault("PytorchGELUTanh", transformers.activations.GELUTanh)
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import gemm
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    gemm.TRITON_AVAILABLE = False
    tokenizer, rounded = _save_base(base, **model or {}), []

    class Recording(AwqQuantizer):
        """The GEMV layout has only a CUDA kernel, so its expected weights are those that went into its packer."""

        def _apply_quant(self, module, named_linears):
            super()._apply_quant(module, named_linears)
            rounded.append(named_linears)

    quantizer = AutoAWQForCausalLM.from_pretrained(str(base), device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": version}
    data = _calibration().tolist()
    quantizer.quantize(
        tokenizer, settings, calib_data=data, max_calib_seq_len=32, apply_clip=False, quantizer_cls=Recording
    )
    quantizer.save_quantized(str(out))
    if version == "gemv":
        decoded = {f"model.layers.0.{name}": layer.weight.data for name, layer in rounded[0].items()}
        return keep(out, name, None, decoded)
    modules = dict(quantizer.model.named_modules())
    # A layer after a scaled activation is checked by the forward pass.
    decoded = {
        name: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T
        for name, layer in modules.items()
        if hasattr(layer, "qweight") and not name.endswith("c_proj")
    }
    return keep(out, name, quantizer.model(torch.tensor([IDS])).logits, decoded)


def auto_round(base, out, name, format, **settings):
    from auto_round import AutoRound

    _save_base(base, intermediate_size=128)
    quantizer = AutoRound(
        str(base), iters=0, disable_opt_rtn=True, device_map="cpu", **{"group_size": 32} | settings
    )
    quantizer.quantize_and_save(str(out), format=format)
    out = next(out.rglob("config.json")).parent
    loaded = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float16, device_map="cpu")
    keep(out, name, loaded(torch.tensor([IDS])).logits, {})


def mlx(base, out, name, model=None, widths=(), **settings):
    import mlx.core as mx
    from mlx_lm import convert
    from mlx_lm.utils import load_model

    _save_base(base, dtype=torch.bfloat16, **model or {})
    config = json.loads((base / "config.json").read_text())
    # mlx-lm reads the keys of published configs, which transformers now keeps elsewhere.
    (base / "config.json").write_text(json.dumps(config | (model or {})))
    if widths:
        choices = iter(widths * 9)
        settings["quant_predicate"] = lambda *_: dict(zip(("bits", "group_size"), next(choices), strict=True))
    convert(str(base), str(out), **{"quantize": True, "q_group_size": 32} | settings)
    loaded, _ = load_model(out)
    loaded.set_dtype(mx.float32)
    keep(out, name, torch.tensor(loaded(mx.array([IDS])).tolist()), {})


_SMALL = {"hidden_size": 32, "intermediate_size": 32}
_LINEAR_ATTENTION = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.25,
    "head_dim": 16,
    "shared_expert_intermediate_size": 32,
    **{f"linear_{part}_head_dim": 32 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 1 for part in ("key", "value")},
}
CASES = {
    gptqmodel: {
        "gptq-desc-act": {"desc_act": True, "act_group_aware": False, "sym": False, "lm_head": True},
        "gptq-v2-mixed": {
            "format": "gptq_v2",
            "sym": False,
            "dynamic": {
                ".*q_proj": {"bits": 2},
                ".*k_proj": {"bits": 3},
                ".*up_proj": {"bits": 8},
                "-:.*o_proj": {},
            },
        },
        "gptq-mixed": {
            "sym": False,
            "group_size": 64,
            "act_group_aware": False,
            "dynamic": {
                ".*q_proj": {"bits": 2},
                ".*k_proj": {"bits": 3},
                ".*up_proj": {"bits": 8, "group_size": -1},
            },
        },
        "gptq-int16-experts": {"pack_dtype": torch.int16, "model": {"model_type": "qwen3_moe", **EXPERTS}},
        "awq-gptqmodel": {
            "method": "awq",
            "format": "gemm",
            "sym": False,
            "model": {"intermediate_size": 128},
        },
        "gptq-embedding": {"with_embedding": True},
        "gptq-gpt2": {"pack_dtype": torch.int8, "model": {"model_type": "gpt2", "n_inner": 64}},
    },
    autoawq: {
        "awq-gemm": {},
        "awq-gemv": {"version": "gemv"},
        "awq-scaled-gelu": {"model": {"model_type": "starcoder2", "num_key_value_heads": 2}},
    },
    auto_round: {
        "auto-round-symmetric": {
            "format": "auto_round",
            "layer_config": {"down_proj": {"bits": 8, "group_size": 64}},
        },
        "auto-round-asymmetric": {"format": "auto_round", "bits": 2, "sym": False},
        "auto-round-awq": {"format": "auto_round:auto_awq", "sym": False},
    },
    mlx: {
        "mlx-mixed-tied": {
            "widths": [(2, 32), (3, 64), (4, 32), (5, 32), (6, 64), (8, 32)],
            "model": {"tie_word_embeddings": True, "intermediate_size": 64},
        },
        "mlx-experts": {
            "model": {"model_type": "mixtral", "num_local_experts": 2, "num_key_value_heads": 1, **_SMALL}
        },
        "mlx-unquantized-hybrid": {
            "quantize": False,
            "model": {"model_type": "qwen3_next", **EXPERTS, **_SMALL, **_LINEAR_ATTENTION},
        },
        "mlx-mxfp4": {"q_mode": "mxfp4", "model": _SMALL},
        "mlx-nvfp4": {"q_mode": "nvfp4", "q_group_size": 16, "model": _SMALL},
        "mlx-mxfp8": {"q_mode": "mxfp8", "q_bits": 8, "model": _SMALL},
    },
}

if __name__ == "__main__":
    (tool,) = (each for each in CASES if each.__name__ == sys.argv[1])
    FIXTURES = FIXTURES.resolve()
    for case in sys.argv[2:] or CASES[tool]:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            # The tools leave logs where they run.
            os.chdir(scratch)
            try:
                tool(Path(scratch, "base"), Path(scratch, "out"), case, **CASES[tool][case])
            except Exception:
                print("FAILED", case, traceback.format_exc()[-900:])
            os.chdir(FIXTURES.parent)
