"""A tiny Qwen 2 as a GGUF file, written by llama.cpp's own Python package."""

import json

import torch

from tests import tiny
from tests.model import architectures


def write(path, kind):
    """Returns the model that the file holds, after the rounding of quantization."""
    import gguf

    model, kind = architectures.build("qwen2"), gguf.GGMLQuantizationType[kind]
    config, writer = model.config, gguf.GGUFWriter(path, "qwen2")
    writer.add_name("tiny")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    _add_tokenizer(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        stored_as = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.numpy().copy(), stored_as)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=stored_as)
        weight.copy_(torch.from_numpy(gguf.dequantize(stored, stored_as)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def _add_tokenizer(writer):
    bpe = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_types([3] + [1] * (len(bpe["vocab"]) - 1))
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
