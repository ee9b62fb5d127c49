"""The architectures that can be read, and the settings of a transformers config that are particular to each."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

from transformers import CONFIG_MAPPING

from ppl.errors import PplError
from ppl.model.gguf.description import Description

Settings = dict[str, Any]

# The values of expert_gating_func.
_SOFTMAX, _SIGMOID = 1, 2


def find_architecture(file: Description) -> tuple[str, Callable[[Description, Settings], Settings]]:
    """transformers' name for the file's model, and a function that adds its own settings to the common ones."""
    if file.file.keys.get("general.type") == "adapter":
        raise PplError(f'"{file.file.name}" is an adapter. Merge it into its model with llama-export-lora.')
    # llama.cpp has one name for some models that transformers tells apart.
    if file.architecture == "llama" and file.key("expert_count", 0):
        return "mixtral", _nothing_more
    if file.architecture == "olmo2" and file.key("attention.sliding_window", 0):
        return "olmo3", _olmo3
    if file.architecture == "deepseek2" and file.has_in_a_layer("exp_probs_b.bias"):
        return "deepseek_v3", _deepseek_v3
    model_type, own_settings = _ARCHITECTURES.get(file.architecture, ("", _nothing_more))
    if model_type not in CONFIG_MAPPING:
        raise PplError(
            f'"{file.file.name}" is of the architecture "{file.architecture}", which cannot be read from GGUF. '
            f"These can: {', '.join(_ARCHITECTURES)}."
        )
    return model_type, own_settings


def _nothing_more(file: Description, settings: Settings) -> Settings:
    return {}


def _falcon(file: Description, settings: Settings) -> Settings:
    file.expect("tensor_data_layout", "jploski")
    has_two_norms = file.has("blk.0.attn_norm_2.weight")
    is_grouped = has_two_norms or file.key("attention.head_count_kv", 1) > 1
    return {"new_decoder_architecture": is_grouped, "num_ln_in_parallel_attn": 2 if has_two_norms else 1}


def _gemma(file: Description, settings: Settings, period: int, layers_of_27b: int) -> Settings:
    """Gemma 2 and 3. No key holds the scale of the queries, and llama.cpp too tells it by the depth."""
    layers, period = file.key("block_count"), file.key("attention.sliding_window_pattern", period)
    width = file.key("embedding_length") // file.key("attention.head_count")
    return {
        "query_pre_attn_scalar": width if layers == layers_of_27b else settings["head_dim"],
        "sliding_window": file.key("attention.sliding_window", 0) or 4096,
        "layer_types": _layer_types([(layer + 1) % period != 0 for layer in range(layers)]),
    }


def _gemma2(file: Description, settings: Settings) -> Settings:
    return _gemma(file, settings, period=2, layers_of_27b=46)


def _gemma3(file: Description, settings: Settings) -> Settings:
    rope = {"full_attention": settings["rope_parameters"], "sliding_attention": _sliding_rope(file)}
    period = 6 if file.key("attention.sliding_window", 0) else 1
    return _gemma(file, settings, period, layers_of_27b=62) | {"rope_parameters": rope}


def _gemma4(file: Description, settings: Settings) -> Settings:
    slides = file.key("attention.sliding_window_pattern")
    widths, heads = (_by_layer(file, key) for key in ("feed_forward_length", "attention.head_count_kv"))
    head_dim, first_full = file.key("attention.key_length_swa"), slides.index(False)
    file.expect("rope.dimension_count_swa", head_dim)
    if file.key("attention.shared_kv_layers", 0):
        # Layers that borrow their keys and values may still hold weights for them.
        shared = range(len(slides) - file.key("attention.shared_kv_layers"), len(slides))
        file.pass_over(*(f"blk.{layer}.attn_{part}" for layer in shared for part in "kv"))
    rope = {"full_attention": _proportional_rope(file, settings), "sliding_attention": _sliding_rope(file)}
    return {
        "layer_types": _layer_types(slides),
        "sliding_window": file.key("attention.sliding_window"),
        "rope_parameters": rope,
        "head_dim": head_dim,
        "global_head_dim": settings["head_dim"],
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[first_full],
        "attention_k_eq_v": not file.has(f"blk.{first_full}.attn_v.weight"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": file.has("blk.0.ffn_gate_inp.weight"),
        "vocab_size_per_layer_input": settings["vocab_size"],
    }


def _proportional_rope(file: Description, settings: Settings) -> Settings:
    """The file stops the frequencies that do not rotate by dividing them by a huge number."""
    divisors = file.tensor("rope_freqs.weight").values()
    rotated = int((divisors == 1).sum())
    if settings["rope_parameters"]["rope_type"] != "default" or (divisors[rotated:] < 1e20).any():
        file.refuse("rope_freqs.weight")
    share = rotated / len(divisors)
    return settings["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": share}


def _sliding_rope(file: Description, theta: float = 10_000.0) -> Settings:
    return {"rope_type": "default", "rope_theta": file.key("rope.freq_base_swa", theta)}


def _layer_types(slides: list[bool]) -> list[str]:
    return ["sliding_attention" if sliding else "full_attention" for sliding in slides]


def _by_layer(file: Description, key: str) -> list[int]:
    value = file.key(key)
    return value if isinstance(value, list) else [value] * file.key("block_count")


def _gpt2(file: Description, settings: Settings) -> Settings:
    width = file.key("feed_forward_length")
    return {"n_inner": None if width == 4 * settings["n_embd"] else width}


def _gpt_oss(file: Description, settings: Settings) -> Settings:
    return {"sliding_window": file.key("attention.sliding_window")}


def _lfm2(file: Description, settings: Settings) -> Settings:
    heads = _by_layer(file, "attention.head_count_kv")
    return {
        "num_key_value_heads": max(heads),
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "block_auto_adjust_ff_dim": False,
    }


def _mamba(file: Description, settings: Settings) -> Settings:
    file.expect("ssm.dt_b_c_rms", False)
    return {}


def _minimax(file: Description, settings: Settings) -> Settings:
    file.expect("expert_gating_func", _SIGMOID)
    return {}


def _phi3(file: Description, settings: Settings) -> Settings:
    return {
        "sliding_window": file.key("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": file.key(
            "rope.scaling.original_context_length", settings["max_position_embeddings"]
        ),
    }


def _qwen3_moe(file: Description, settings: Settings) -> Settings:
    return {"norm_topk_prob": True}


def _qwen3_vl(file: Description, settings: Settings) -> Settings:
    """Without images it is Qwen3: a token has the same position in each of RoPE's sections."""
    file.pass_over("n_deepstack_layers", "rope.dimension_sections")
    return _qwen3_moe(file, settings) if file.has("expert_count") else {}


def _skip_draft_layers(file: Description) -> int:
    """The number of layers. Blocks after them draft further tokens, and take no part in the next one's logits."""
    layers = file.key("block_count") - file.key("nextn_predict_layers", 0)
    file.pass_over(*(f"blk.{layer}." for layer in range(layers, file.key("block_count"))))
    return layers


def _qwen3_next(file: Description, settings: Settings) -> Settings:
    layers, period = _skip_draft_layers(file), file.key("full_attention_interval", 4)
    recurrent = file.key("attention.recurrent_layers", [(layer + 1) % period for layer in range(layers)])
    return {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "linear_value_head_dim": file.key("ssm.inner_size") // file.key("ssm.time_step_rank"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | settings["rope_parameters"],
    }


def _qwen35(file: Description, settings: Settings) -> Settings:
    own = _qwen3_next(file, settings)
    sections = [section for section in file.key("rope.dimension_sections") if section]
    own["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    return own


def _stablelm(file: Description, settings: Settings) -> Settings:
    # Converters write this key as true when the model's config lacks it, so llama.cpp goes by the tensors.
    file.pass_over("use_parallel_residual")
    return {
        "use_parallel_residual": not file.has("blk.0.ffn_norm.weight"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | settings["rope_parameters"],
    }


def _nemotron(file: Description, settings: Settings) -> Settings:
    return {"rope_parameters": {"partial_rotary_factor": 1.0} | settings["rope_parameters"]}


def _deepseek_experts(file: Description, gating: int) -> Settings:
    """The experts of DeepSeek and GLM. A key that is absent turns its feature off, unlike transformers' defaults."""
    file.expect("expert_gating_func", gating)
    return {
        "num_hidden_layers": _skip_draft_layers(file),
        "first_k_dense_replace": file.key("leading_dense_block_count", 0),
        "n_group": file.key("expert_group_count", 0) or 1,
        "topk_group": file.key("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": file.key("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": file.key("expert_weights_norm", False),
    }


def _latent_attention(file: Description, settings: Settings) -> Settings:
    rope, heads = settings["rope_parameters"], file.key("attention.head_count")
    # Newer files describe the KV cache, which has one head, and give a real head's sizes in further keys.
    file.expect("attention.head_count_kv", heads, 1)
    key, value = (
        file.key(f"attention.{part}_length_mla", file.key(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    if rope["rope_type"] == "yarn":
        # DeepSeek's YaRN scales whole heads, where the usual one scales the part that rotates.
        file.expect("rope.scaling.attn_factor", 1.0)
        file.expect("rope.scaling.yarn_attn_factor", 1.0)
        mscale = 10 * file.key("rope.scaling.yarn_log_multiplier")
        rope = rope | {"attention_factor": 1.0, "mscale": mscale, "mscale_all_dim": mscale}
    return {
        "num_key_value_heads": heads,
        "q_lora_rank": file.key("attention.q_lora_rank", 0) or None,
        "qk_rope_head_dim": file.key("rope.dimension_count"),
        "qk_nope_head_dim": key - file.key("rope.dimension_count"),
        "v_head_dim": value,
        "rope_parameters": rope,
    }


def _deepseek_v2(file: Description, settings: Settings) -> Settings:
    # transformers has the setting, and ignores it.
    file.expect("expert_weights_norm", False)
    own = _deepseek_experts(file, _SOFTMAX) | _latent_attention(file, settings)
    return own | {"topk_method": "group_limited_greedy" if own["n_group"] > 1 else "greedy"}


def _deepseek_v3(file: Description, settings: Settings) -> Settings:
    return _deepseek_experts(file, _SIGMOID) | _latent_attention(file, settings)


def _glm4_moe(file: Description, settings: Settings) -> Settings:
    rope = {"partial_rotary_factor": 1.0} | settings["rope_parameters"]
    return _deepseek_experts(file, _SIGMOID) | {"rope_parameters": rope}


def _llama4(file: Description, settings: Settings) -> Settings:
    return {
        "intermediate_size": file.key("expert_feed_forward_length"),
        "intermediate_size_mlp": file.key("feed_forward_length"),
        "no_rope_layers": [int(rotates) for rotates in file.key("attention.rope_pattern", [])],
        # No key holds this, and llama.cpp too tells Maverick, which has no such norm, by its experts.
        "use_qk_norm": file.key("expert_count") != 128,
    }


def _gemma3n(file: Description, settings: Settings) -> Settings:
    # Older converters wrote this count as a float.
    layers, shared = file.key("block_count"), int(file.key("attention.shared_kv_layers"))
    file.pass_over(*(f"blk.{layer}.attn_{part}" for layer in range(layers - shared, layers) for part in "kv"))
    rope = {"full_attention": settings["rope_parameters"], "sliding_attention": _sliding_rope(file)}
    return _sliding_layers(file, period=5) | {
        "rope_parameters": rope,
        "num_kv_shared_layers": shared,
        # The file has each layer's cutoff in standard deviations, and transformers the share that lies below it.
        "activation_sparsity_pattern": [
            round(NormalDist().cdf(each), 6) for each in file.key("activation_sparsity_scale")
        ],
        "laurel_rank": file.tensor("blk.0.laurel_l.weight").shape[0],
        "vocab_size_per_layer_input": file.tensor("per_layer_token_embd.weight").shape[0],
    }


def _sliding_layers(file: Description, period: int) -> Settings:
    """The pattern is a flag for each layer, or the period at which a layer does not slide."""
    slides = file.key("attention.sliding_window_pattern", period)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides != 0 for layer in range(file.key("block_count"))]
    return {"layer_types": _layer_types(slides), "sliding_window": file.key("attention.sliding_window")}


def _olmo3(file: Description, settings: Settings) -> Settings:
    full = settings["rope_parameters"]
    rope = {"full_attention": full, "sliding_attention": _sliding_rope(file, full["rope_theta"])}
    return _sliding_layers(file, period=4) | {"rope_parameters": rope}


def _granite(file: Description, settings: Settings) -> Settings:
    # In this architecture, false turns RoPE off.
    file.expect("rope.scaling.finetuned", True)
    head_dim = settings.get("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    return {
        "attention_multiplier": file.key("attention.scale", 0) or head_dim**-0.5,
        "logits_scaling": file.key("logit_scale"),
    }


def _cohere(file: Description, settings: Settings) -> Settings:
    return {"logit_scale": file.key("logit_scale", 0) or 1.0}


def _cohere2(file: Description, settings: Settings) -> Settings:
    return _cohere(file, settings) | _sliding_layers(file, period=4)


# llama.cpp's name for each, then transformers' name, and the settings that are particular to it.
_ARCHITECTURES = {
    "bloom": ("bloom", _nothing_more),
    "cohere2": ("cohere2", _cohere2),
    "command-r": ("cohere", _cohere),
    "deepseek2": ("deepseek_v2", _deepseek_v2),
    "falcon": ("falcon", _falcon),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma3n": ("gemma3n_text", _gemma3n),
    "gemma4": ("gemma4_text", _gemma4),
    "glm4moe": ("glm4_moe", _glm4_moe),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gpt2": ("gpt2", _gpt2),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "lfm2": ("lfm2", _lfm2),
    "llama": ("llama", _nothing_more),
    "llama4": ("llama4_text", _llama4),
    "mamba": ("mamba", _mamba),
    "minimax-m2": ("minimax_m2", _minimax),
    "nemotron": ("nemotron", _nemotron),
    "olmo2": ("olmo2", _nothing_more),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _nothing_more),
    "qwen2moe": ("qwen2_moe", _nothing_more),
    "qwen3": ("qwen3", _nothing_more),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen3next": ("qwen3_next", _qwen3_next),
    "qwen3vl": ("qwen3", _qwen3_vl),
    "qwen3vlmoe": ("qwen3_moe", _qwen3_vl),
    "stablelm": ("stablelm", _stablelm),
    "starcoder2": ("starcoder2", _nothing_more),
}
