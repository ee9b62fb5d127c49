"""GGUF's blocks decode to the bits that llama.cpp's own package gives."""

import numpy as np
import pytest
import torch

from ppl.checkpoints.gguf_blocks import dequantize

gguf = pytest.importorskip("gguf")
IN_TORCH = [
    "F32",
    "F16",
    "BF16",
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*IN_TORCH, "IQ2_XS", "TQ2_0"])
def test_any_bytes_decode_to_the_bits_that_gguf_gives(name, device):
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shapes = [(1,), (1, 1), (64, 64), *(random.integers(1, 6, 1 + draw % 3) for draw in range(12))]
    for *rows, blocks in shapes:
        packed = random.integers(0, 256, (*rows, blocks * block_bytes), np.uint8)
        # Zero scales give zeros of either sign, which a hash tells apart.
        packed[random.random(packed.shape) < 0.1] = 0
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(packed, kind)
        given = torch.tensor(packed, device=device)
        found = dequantize(given, kind).cpu().numpy()
        is_number = ~np.isnan(expected)
        assert np.array_equal(~np.isnan(found), is_number)
        assert np.array_equal(found.view(np.int32)[is_number], expected.view(np.int32)[is_number])
        assert np.array_equal(given.cpu(), packed)


@pytest.mark.parametrize("name", IN_TORCH)
def test_common_types_are_decoded_without_leaving_their_device(name):
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    values = dequantize(torch.empty(3, 2 * block_bytes, dtype=torch.uint8, device="meta"), kind)
    assert (values.shape, values.device.type) == ((3, 2 * block_values), "meta")
