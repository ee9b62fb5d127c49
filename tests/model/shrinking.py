"""The sizes that make a config tiny: by the field's name, and by model type where that is not enough."""

VOCABULARY = 320
LAYERS = 2

_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    LAYERS: """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth num_blocks
        num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts""",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    64: """hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        input_embedding_size output_embedding_size attention_hidden_size lru_width out_hidden_size
        intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner d_inner dff dim_ff
        intermediate_size_mlp dense_intermediate_size feed_forward_size projection_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size""",
    16: """head_dim d_head dim_head kv_channels v_head_dim q_lora_rank kv_lora_rank o_lora_rank global_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim mamba_d_state state_size
        ssm_state_size hidden_size_per_layer_input swa_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window chunk_size mamba_chunk_size
        sliding_window_size attention_chunk_size attention_window_size local_attention_window_len""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_key_value_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads swa_num_key_value_heads""",
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# Most default to no effect, which would hide their loss.
AFTER_HEAD = {
    "final_logit_softcapping": 30.0,
    "logit_scale": 0.6,
    "logits_scaling": 1.5,
    "lm_head_multiplier": 0.6,
}

_HYBRID = {"layer_types": ["conv", "full_attention"]}
_QWEN4_EXP = {f"indexer_{name}": 16 for name in ("head_dim", "budget")} | {
    # With few heads, many scores tie at 0, and the model's own choice among ties changes with its input's length.
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 2,
}
_BLT_PART = {"hidden_size_global": 64, "vocab_size": VOCABULARY}


def _rope_in_sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}}


_SECTIONED = "glm4v_text glm_ocr_text paddleocr_vl_text qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text"
EXCEPTIONS = {
    **dict.fromkeys(_SECTIONED.split(), _rope_in_sections(4, 2, 2)),
    "glm4v_moe_text": _rope_in_sections(2, 1, 1),
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "encoder_config": _BLT_PART, "decoder_config": _BLT_PART},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64},
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "modernbert-decoder": {"local_attention": 16},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe"]},
    "qwen4_exp_text": _QWEN4_EXP,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
}
