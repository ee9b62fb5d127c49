"""Write files.npz: tiny random models as llama.cpp converts them, and the scores that they should get.

    PYTHONPATH=llama.cpp:llama.cpp/gguf-py python -m tests.model.converted.make

It needs sentencepiece, and llama-perplexity on the PATH.
"""

import copy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.suites import llama_cpp
from tests import tiny
from tests.model import reference

FILES = Path(__file__).with_name("files.npz")
TEXT, WINDOW = tiny.prose(60), 32

_SIZES = {
    "vocab_size": 272,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_EXPERTS = {"moe_intermediate_size": 4, "num_experts_per_tok": 2}
_SHARED_EXPERTS = _EXPERTS | {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "n_group": 1,
    "topk_group": 1,
}
_MLA = _SHARED_EXPERTS | {
    "num_key_value_heads": 2,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 4,
}
_GROUPS = {"n_group": 2, "topk_group": 1}
_SLIDING = {"num_hidden_layers": 4, "sliding_window": 8}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.25,
    "logits_scaling": 2.0,
}
_LLAMA4 = {"head_dim": 8, "num_hidden_layers": 4, "intermediate_size": 2, "intermediate_size_mlp": 12}
_QWEN3_VL = {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]},
}


def _deepseek_yarn(mscale):
    return {"rope_parameters": _YARN | {"mscale": mscale, "mscale_all_dim": mscale}}


# A model type, then after a space whatever tells two of one type apart.
MODELS = {
    "cohere": {"logit_scale": 0.5},
    "cohere2": _SLIDING | {"logit_scale": 0.5, "rotary_pct": 1.0},
    "deepseek_v2": _MLA | _deepseek_yarn(0.707),
    "deepseek_v2 grouped": _MLA | _GROUPS | {"topk_method": "group_limited_greedy"},
    "deepseek_v2 lite": _MLA | {"q_lora_rank": None, "n_shared_experts": 2},
    "deepseek_v3": _MLA | _GROUPS | _deepseek_yarn(1.0) | {"scoring_func": "sigmoid"},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "head_dim": 8,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0],
        "vocab_size_per_layer_input": 272,
        "hidden_size_per_layer_input": 2,
        "laurel_rank": 3,
        "rope_parameters": None,
    },
    "glm4_moe": _SHARED_EXPERTS
    | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 1},
    "granite": _GRANITE | {"tie_word_embeddings": True},
    "granitemoe": _GRANITE | {"num_local_experts": 4, "intermediate_size": 4},
    "llama4_text": _LLAMA4
    | {"num_local_experts": 16, "interleave_moe_layer_step": 2, "rope_parameters": _LLAMA3},
    "llama4_text maverick": _LLAMA4
    | {"num_local_experts": 128, "use_qk_norm": False, "num_hidden_layers": 1, "intermediate_size": 1},
    "olmo2": {},
    "olmo3": _SLIDING
    | {"rope_parameters": {"full_attention": _YARN, "sliding_attention": _SIZES["rope_parameters"]}},
    "qwen3_next": _EXPERTS
    | {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "num_experts": 4,
        "shared_expert_intermediate_size": 6,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL | _EXPERTS | {"num_experts": 4},
}


def build(model_type, settings):
    settings = copy.deepcopy(_SIZES | settings)
    if model_type.startswith("qwen3_vl"):
        vision = {"depth": 1, "hidden_size": 8, "num_heads": 1, "out_hidden_size": 16}
        vision |= {"intermediate_size": 8, "deepstack_visual_indexes": [0]}
        config = CONFIG_MAPPING[model_type](text_config=settings, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[model_type](**settings))
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        # Few different values, so that the files compress well.
        tensor.copy_((torch.randint_like(tensor, 4) - 1.5) / 4 + ("norm" in name))
    return model.eval()


def as_published(config, weights):
    """Some makers' checkpoints, which the converter expects, differ from those that transformers saves."""

    def copies(part, source, target):
        found = [name for name in weights if f"layers.{source}.{part}" in name]
        return {name.replace(f"layers.{source}.", f"layers.{target}."): weights[name] for name in found}

    layers = config.get_text_config().num_hidden_layers
    if config.model_type == "qwen3_vl_moe":
        return weights | {name: weight.mT for name, weight in weights.items() if ".experts." in name}
    if config.model_type == "gemma3n_text":
        # Layers that share a KV cache have weights of their own for it, which nothing uses.
        for layer in range(layers - config.num_kv_shared_layers, layers):
            weights |= copies("self_attn.k", 0, layer) | copies("self_attn.v", 0, layer)
    if config.model_type == "glm4_moe":
        # A last block drafts a further token.
        weights |= copies("", layers - 1, layers)
        width = config.hidden_size
        draft = {
            "eh_proj": torch.ones(width, 2 * width),
            "enorm": torch.ones(width),
            "hnorm": torch.ones(width),
        }
        weights |= {f"model.layers.{layers}.{name}.weight": weight for name, weight in draft.items()}
    return weights


def convert(model, tokenizer, folder):
    import convert_hf_to_gguf
    from conversion.base import TextModel

    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    weights = as_published(model.config, load_file(folder / "model.safetensors"))
    save_file(
        {name: weight.contiguous().clone() for name, weight in weights.items()}, folder / "model.safetensors"
    )
    path = folder / "model.gguf"
    flags = ["--no-mtp"] if model.config.model_type == "qwen3_next" else []
    with (
        mock.patch.object(sys, "argv", ["", str(folder), "--outfile", str(path), "--outtype", "f32", *flags]),
        # The converter knows tokenizers by a hash, and some families by their special tokens.
        mock.patch.object(TextModel, "get_vocab_base_pre", return_value="gpt-2"),
        mock.patch.object(TextModel, "_set_vocab_glm", TextModel._set_vocab_gpt2),
    ):
        convert_hf_to_gguf.main()
    return path


def llama_perplexity(path):
    """NaN where llama.cpp cannot run the file: it has some sizes of the published models built in."""
    text = path.with_name("text")
    text.write_text(TEXT)
    try:
        return llama_cpp.perplexity(path, text, WINDOW, "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    except subprocess.CalledProcessError:
        return np.nan


def record(name, settings):
    model, tokenizer = build(name.split()[0], settings), tiny.tokenizer(_SIZES["vocab_size"])
    with TemporaryDirectory() as folder:
        path = convert(model, tokenizer, Path(folder))
        return {
            f"{name}/file": np.fromfile(path, np.uint8),
            f"{name}/nll": reference.own_nll(model, reference.documents()),
            f"{name}/llama-perplexity": llama_perplexity(path),
        }


if __name__ == "__main__":
    np.savez_compressed(
        FILES, **{key: value for each in MODELS.items() for key, value in record(*each).items()}
    )
