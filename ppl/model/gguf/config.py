"""A GGUF file's keys, as a transformers config."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING

from ppl.errors import PplError
from ppl.model.gguf.description import Description
from ppl.model.gguf.rope import rope_parameters

Settings = dict[str, Any]

# Each key goes to the first of its settings that the config has.
_SETTINGS = {
    "context_length": "max_position_embeddings n_positions",
    "block_count": "num_hidden_layers n_layer",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size ffn_hidden_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads num_kv_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_epsilon norm_eps",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel linear_conv_kernel_dim",
    "ssm.state_size": "state_size linear_key_head_dim",
    "ssm.time_step_rank": "time_step_rank linear_num_value_heads",
    "ssm.group_count": "linear_num_key_heads",
}
# A setting that says whether the model has a tensor.
_OPTIONAL_TENSORS = {
    "attention_bias": "blk.0.attn_q.bias",
    "use_qkv_bias": "blk.0.attn_q.bias",
    "mlp_bias": "blk.0.ffn_up.bias",
    "conv_bias": "blk.0.shortconv.in_proj.bias",
}
# A config may have no setting for these. They only state sizes, which the tensors' shapes are checked against.
_SIZES = (
    "vocab_size",
    "context_length",
    "feed_forward_length",
    "expert_feed_forward_length",
    "attention.head_count",
    "attention.value_length",
    "ssm.inner_size",
)
_TOKEN_IDS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


def config_of(file: Description) -> Any:
    model_type, own_settings = _architecture(file)
    config_class = CONFIG_MAPPING[model_type]
    known = {field.name for field in fields(config_class)}
    settings = _sizes(file, known) | _token_ids(file)
    settings |= {name: file.has(tensor) for name, tensor in _OPTIONAL_TENSORS.items() if name in known}
    if "rope_parameters" in known:
        head_dim = _head_dim(file)
        settings["rope_parameters"] = rope_parameters(file, head_dim)
        if "head_dim" in known or head_dim * file.key("attention.head_count") != file.key("embedding_length"):
            settings["head_dim"] = head_dim
        if "partial_rotary_factor" in settings["rope_parameters"] and model_type not in _PARTLY_ROTATED:
            file.refuse("rope.dimension_count")
    file.expect("attention.causal", True)
    for name in ("expert_count", "expert_used_count"):
        if not file.has("blk.0.ffn_gate_inp.weight"):
            file.expect(name, 0)
    # The pooling is that of embeddings, which leaves the logits alone.
    file.pass_over(*_SIZES, "pooling_type")
    return config_class(**settings | own_settings(file, settings))


def _architecture(file: Description) -> tuple[str, Callable[[Description, Settings], Settings]]:
    if file.file.keys.get("general.type") == "adapter":
        raise PplError(f'"{file.file.name}" is an adapter. Merge it into its model with llama-export-lora.')
    if file.architecture == "llama" and file.key("expert_count", 0):
        return "mixtral", _nothing_more
    model_type, own_settings = _ARCHITECTURES.get(file.architecture, ("", _nothing_more))
    if model_type not in CONFIG_MAPPING:
        raise PplError(
            f'"{file.file.name}" is of the architecture "{file.architecture}", which cannot be read from GGUF. '
            f"These can: {', '.join(_ARCHITECTURES)}."
        )
    return model_type, own_settings


def _sizes(file: Description, known: set[str]) -> Settings:
    if not file.has("token_embd.weight"):
        raise PplError(f'"{file.file.name}" holds no embeddings, so it is not a whole language model.')
    settings = {
        "vocab_size": file.file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not file.has("output.weight"),
    }
    if "num_key_value_heads" in known:
        settings["num_key_value_heads"] = file.key("attention.head_count")
    for key, names in _SETTINGS.items():
        name = next((name for name in names.split() if name in known), None)
        if name and file.has(key):
            settings[name] = file.key(key)
    return settings


def _token_ids(file: Description) -> Settings:
    keys = {name: f"tokenizer.ggml.{token}_token_id" for name, token in _TOKEN_IDS.items()}
    ids = {name: file.file.keys[key] for name, key in keys.items() if key in file.file.keys}
    return {"pad_token_id": None} | ids


def _head_dim(file: Description) -> int:
    return file.key("attention.key_length", file.key("embedding_length") // file.key("attention.head_count"))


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


def _sliding_rope(file: Description) -> Settings:
    return {"rope_type": "default", "rope_theta": file.key("rope.freq_base_swa", 10_000.0)}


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
    sigmoid = 2
    file.expect("expert_gating_func", sigmoid)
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


def _qwen35(file: Description, settings: Settings) -> Settings:
    # The last blocks draft further tokens, and take no part in the next one's logits.
    layers = file.key("block_count") - file.key("nextn_predict_layers", 0)
    file.pass_over(*(f"blk.{layer}." for layer in range(layers, file.key("block_count"))))
    sections = [section for section in file.key("rope.dimension_sections") if section]
    mrope = {"mrope_section": sections, "mrope_interleaved": True}
    period = file.key("full_attention_interval", 4)
    recurrent = file.key("attention.recurrent_layers", [(layer + 1) % period for layer in range(layers)])
    return {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "linear_value_head_dim": file.key("ssm.inner_size") // file.key("ssm.time_step_rank"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | settings["rope_parameters"] | mrope,
    }


def _stablelm(file: Description, settings: Settings) -> Settings:
    # Converters write this key as true when the model's config lacks it, so llama.cpp goes by the tensors.
    file.pass_over("use_parallel_residual")
    return {
        "use_parallel_residual": not file.has("blk.0.ffn_norm.weight"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | settings["rope_parameters"],
    }


def _nemotron(file: Description, settings: Settings) -> Settings:
    return {"rope_parameters": {"partial_rotary_factor": 1.0} | settings["rope_parameters"]}


# llama.cpp's name for each, then transformers' name, and the settings that are particular to it.
_ARCHITECTURES = {
    "bloom": ("bloom", _nothing_more),
    "falcon": ("falcon", _falcon),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gpt2": ("gpt2", _gpt2),
    "lfm2": ("lfm2", _lfm2),
    "llama": ("llama", _nothing_more),
    "mamba": ("mamba", _mamba),
    "minimax-m2": ("minimax_m2", _minimax),
    "nemotron": ("nemotron", _nemotron),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _nothing_more),
    "qwen2moe": ("qwen2_moe", _nothing_more),
    "qwen3": ("qwen3", _nothing_more),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35),
    "stablelm": ("stablelm", _stablelm),
    "starcoder2": ("starcoder2", _nothing_more),
}
_PARTLY_ROTATED = ("minimax_m2", "nemotron", "phi3", "qwen3_5_text", "qwen3_5_moe_text", "stablelm")
