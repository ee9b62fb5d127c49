"""A Llama of any shape as a Q4_K_M file, written from random blocks, so that it is never held in memory."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suites import gguf_file, texts
from benchmarks.suites.models import RandomWeights

_UNUSED_TOKEN, _Q4_K_M = 5, 15


def write(path: Path, model: RandomWeights) -> Any:
    """Write the file, and return its tokenizer."""
    import gguf

    config, tokenizer = model.config, texts.offline_tokenizer(model.head.vocab_size)
    keys = gguf_file.model_keys(config) | gguf_file.tokenizer_keys(tokenizer) | {"general.file_type": _Q4_K_M}
    # llama.cpp wants a token for each row.
    for number in range(len(tokenizer), config.vocab_size):
        keys["tokenizer.ggml.tokens"].append(f"[PAD{number}]")
        keys["tokenizer.ggml.token_type"].append(_UNUSED_TOKEN)
    writer, tensors = gguf.GGUFWriter(path, "llama"), _list_tensors(config)
    gguf_file.add_keys(writer, keys)
    for name, (shape, kind, _) in tensors.items():
        values, size = gguf.GGML_QUANT_SIZES[stored_as := gguf.GGMLQuantizationType[kind]]
        packed = (*shape[:-1], shape[-1] // values * size)
        writer.add_tensor_info(name, packed, np.dtype(np.uint8), int(np.prod(packed)), stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for shape, kind, deviation in tensors.values():
        is_norm, blocks = kind == "F32", int(np.prod(shape)) // 256
        writer.write_tensor_data(
            np.ones(shape, np.float32) if is_norm else _draw(generator, blocks, kind, deviation)
        )
    writer.close()
    return tokenizer


def _list_tensors(config: Any) -> dict[str, tuple[tuple[int, ...], str, float]]:
    """Each tensor's shape, type and standard deviation. The types are mixed as llama-quantize mixes them."""
    width, inner, count = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    keys, small = config.num_key_value_heads * config.head_dim, 0.5 / width**0.5
    tensors = {
        "token_embd": ((config.vocab_size, width), "Q4_K", 1.0),
        "output_norm": ((width,), "F32", 0.0),
        "output": ((config.vocab_size, width), "Q6_K", 3 / width**0.5),
    }
    for at in range(count):
        is_precise = at < count // 8 or at >= 7 * count // 8 or (at - count // 8) % 3 == 2
        mixed = "Q6_K" if is_precise else "Q4_K"
        layer = {
            "attn_norm": ((width,), "F32", 0.0),
            "attn_q": ((width, width), "Q4_K", 2 * small),
            "attn_k": ((keys, width), "Q4_K", 2 * small),
            "attn_v": ((keys, width), mixed, small),
            "attn_output": ((width, width), "Q4_K", 2 * small),
            "ffn_norm": ((width,), "F32", 0.0),
            "ffn_gate": ((inner, width), "Q4_K", 2 * small),
            "ffn_up": ((inner, width), "Q4_K", small),
            "ffn_down": ((width, inner), mixed, 1 / inner**0.5),
        }
        tensors |= {f"blk.{at}.{name}": each for name, each in layer.items()}
    return {f"{name}.weight": each for name, each in tensors.items()}


def _draw(generator: np.random.Generator, count: int, kind: str, deviation: float) -> np.ndarray:
    """Blocks of 256 uniform values around 0. Every inner scale is 8, or -8."""
    size = 144 if kind == "Q4_K" else 210
    blocks = generator.integers(2**64, size=-(-count * size // 8), dtype=np.uint64).view(np.uint8)
    blocks = blocks[: count * size].reshape(count, size)
    if kind == "Q4_K":
        step = deviation / 8 / np.arange(16).std()
        blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
        blocks[:, 4:12], blocks[:, 12:16] = 0x08, 0x88
    else:
        blocks[:, 192:208] = np.array([8, -8] * 8, np.int8).view(np.uint8)
        blocks[:, 208:] = np.array([deviation / 8 / np.arange(64).std()], np.float16).view(np.uint8)
    return blocks
