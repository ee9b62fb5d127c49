"""A Llama or a Qwen 2 as a GGUF file, written with llama.cpp's own Python package."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch


def write(
    path: Path,
    model: Any,
    tokenizer: Any,
    kind: str = "F32",
    keys: dict[str, Any] | None = None,
    tensors: dict[str, np.ndarray] | None = None,
    **splitting: int,
) -> Path:
    """Also rounds `model`, in place, to the weights that the file holds. A key that is None is left out."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type, **splitting)
    add_keys(writer, model_keys(config) | tokenizer_keys(tokenizer) | (keys or {}))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored_as = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        stored = gguf.quantize(weight.detach().numpy().copy(), stored_as)
        weight.data = torch.tensor(gguf.dequantize(stored, stored_as))
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates neighbouring rows of a head together, and transformers rows half a head apart.
            stored = stored[
                np.arange(len(stored)).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
            ]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=stored_as)
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_keys(writer: Any, keys: dict[str, Any]) -> None:
    import gguf

    for key, value in keys.items():
        # llama.cpp wants a count unsigned, and gguf would take it for signed.
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def model_keys(config: Any) -> dict[str, Any]:
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "vocab_size": config.vocab_size,
    }
    return {f"{config.model_type}.{key}": value for key, value in keys.items()}


def tokenizer_keys(tokenizer: Any) -> dict[str, Any]:
    """For a byte-level BPE that cuts text into words as GPT-2 does."""
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    normal, control, special = 1, 3, set(tokenizer.all_special_tokens)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [control if token in special else normal for token in tokens],
        "merges": [" ".join(pair) for pair in bpe["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
