"""A GGUF file's keys, as a transformers config."""

from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING

from ppl.errors import PplError
from ppl.model.gguf.architectures import Settings, find_architecture
from ppl.model.gguf.description import Description
from ppl.model.gguf.rope import rope_parameters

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
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "attention.kv_lora_rank": "kv_lora_rank",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "altup.active_idx": "altup_active_idx",
    "altup.num_inputs": "altup_num_inputs",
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
    "use_qk_norm": "blk.0.attn_q_norm.weight",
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
_PARTLY_ROTATED = (
    "glm4_moe",
    "minimax_m2",
    "nemotron",
    "phi3",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "stablelm",
)
_TOKEN_IDS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


def config_of(file: Description) -> Any:
    model_type, own_settings = find_architecture(file)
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
        if not file.has_in_a_layer("ffn_gate_inp.weight"):
            file.expect(name, 0)
    # The pooling is that of embeddings, which leaves the logits alone.
    file.pass_over(*_SIZES, "pooling_type")
    return config_class(**settings | own_settings(file, settings))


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
    if file.has("attention.kv_lora_rank"):
        # For latent attention, transformers counts only the part of a head that rotates.
        return file.key("rope.dimension_count")
    return file.key("attention.key_length", file.key("embedding_length") // file.key("attention.head_count"))
