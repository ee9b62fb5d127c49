"""Convert a tiny model of each type with mlx-lm, and compare our scores with those of its forward pass.

    python -m tests.formats.sweep_mlx [MODEL_TYPE ...]

A type belongs in `MODEL_TYPES` only if it passes here. Types with a layout of their own are kept as fixtures.
"""

import copy
import json
import sys
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import torch
from mlx_lm import convert
from mlx_lm.utils import load_model

import ppl
from ppl.model.formats import mlx
from tests import tiny
from tests.formats.make_integer_fixtures import IDS, keep
from tests.model import architectures, reference

_KEPT = ("deepseek_v3", "gpt_oss", "granitemoe", "qwen3_5_moe")
_TIED = ("cohere", "cohere2", "gemma", "gemma2", "gemma3", "gemma4", "lfm2")
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 64}
_GEMMA3 = {
    "final_logit_softcapping": None,
    "sliding_window_pattern": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
_LINEAR = {"linear_key_head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_INTERVAL = {"full_attention_interval": 2}
# The tiny model's settings, so that both libraries define the same model, and keys that only mlx-lm reads.
_SETTINGS = {
    "apertus": ({}, {"mlp_bias": False, "post_norm": False, "qk_norm": True}),
    "cohere2": ({"layer_types": _GEMMA3["layer_types"]}, {"sliding_window_pattern": 2, "head_dim": 16}),
    "deepseek_v2": ({"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, {}),
    "deepseek_v3": ({"kv_lora_rank": 32, "qk_nope_head_dim": 32}, {}),
    "exaone4": (
        {"sliding_window": None, "layer_types": ["full_attention"] * 2},
        {"sliding_window_pattern": None, "head_dim": 16},
    ),
    "gemma2": ({"sliding_window": 64}, {}),
    "gemma3": ({"text_config": _GEMMA3}, {"sliding_window_pattern": 2}),
    "gemma3_text": (_GEMMA3, {"sliding_window_pattern": 2}),
    "gemma4_text": (
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        {},
    ),
    "glm": ({"partial_rotary_factor": 1.0}, {}),
    "glm4_moe": ({}, {"head_dim": 16}),
    "qwen3_moe": ({}, {"head_dim": 16}),
    "granitemoe": ({"num_local_experts": 2}, {}),
    "gpt_oss": ({"num_local_experts": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, {}),
    "starcoder2": ({"hidden_act": "gelu"}, {}),
    "glm4_moe_lite": ({"rms_norm_eps": 1e-6}, {}),
    "lfm2": (
        {"block_auto_adjust_ff_dim": False},
        {
            "block_dim": 64,
            "block_ff_dim": 64,
            "block_multiple_of": 1,
            "block_ffn_dim_multiplier": 1,
            "full_attn_idxs": [1],
        },
    ),
    "mamba2": ({}, {"intermediate_size": 128}),
    "minimax_m2": ({}, {"shared_intermediate_size": 0, "rotary_dim": 16}),
    "mistral": ({"sliding_window": None}, {}),
    "mistral3": ({"text_config": {"sliding_window": None}}, {}),
    "olmo3": ({}, {"rope_theta": 500000.0}),
    "qwen3_5": ({"text_config": _LINEAR}, _INTERVAL),
    "qwen3_5_moe": ({"text_config": _LINEAR}, _INTERVAL),
    "qwen3_next": (_LINEAR, _INTERVAL),
}


def _with_older_keys(config, extra):
    """mlx-lm reads the keys of published configs, some of which transformers no longer writes."""
    if config["model_type"].startswith("qwen3_5") and config.pop("architectures", None):
        config = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config}
    if "text_config" in config:
        return config | {"vocab_size": 320, "text_config": _with_older_keys(config["text_config"], extra)}
    rope = config.get("rope_parameters") or {}
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if "rope_type" in rope:
        older["rope_scaling"] = rope
    if "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    return older | config | extra


def largest_error(model_type, folder):
    settings, extra = _SETTINGS.get(model_type, ({}, {}))
    model = architectures.build(model_type, **copy.deepcopy(settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    if model_type in _TIED:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    weights = model.state_dict()
    if model_type == "gpt_oss":
        # mlx-lm takes its experts only with the names and axes that MXFP4 gives them.
        weights = {
            f"{key}.weight" if key.endswith("_proj") else key: each.mT.contiguous()
            if key.endswith("_proj")
            else each
            for key, each in weights.items()
        }
    model.save_pretrained(
        folder / "base", state_dict=weights, save_original_format=model_type != "qwen3_5_moe"
    )
    tiny.tokenizer().save_pretrained(folder / "base")
    config = folder / "base" / "config.json"
    config.write_text(json.dumps(_with_older_keys(json.loads(config.read_text()), extra)))
    convert(str(folder / "base"), str(folder / "mlx"), quantize=True, q_group_size=32)
    logits = torch.tensor(load_model(folder / "mlx")[0](mx.array([IDS])).tolist())
    if model_type in _KEPT:
        keep(folder / "mlx", f"mlx-{model_type}", logits, {})
    expected = -logits[0].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    return abs(reference.our_nll(ppl.Scorer(folder / "mlx", bos="never"), [IDS]) - expected.numpy()).max()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mlx.MODEL_TYPES = sys.argv[1:] or sorted(mlx.MODEL_TYPES)
    for name in mlx.MODEL_TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                print("RESULT", name, f"{largest_error(name, Path(scratch)):.1e}", flush=True)
            except Exception as error:
                print("RESULT", name, "raised", repr(error)[:300], flush=True)
