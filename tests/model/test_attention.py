"""Grouped-query attention stays on a kernel that does not store its scores."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import ppl
from benchmarks.support.measuring import peak_extra_bytes
from ppl.model import live
from ppl.model.attention import efficient_attention
from tests.model import architectures, reference

CUDA = torch.device("cuda")
IDS = torch.arange(20, 44).view(2, 12)


class SeenAttention(TorchFunctionMode):
    """Notes the numbers of query, key and value heads that reach PyTorch."""

    def __init__(self):
        super().__init__()
        self.heads = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is scaled_dot_product_attention:
            self.heads.add(tuple(it.shape[1] for it in args[:3]))
        return func(*args, **(kwargs or {}))


def grouped_model(**sizes):
    model = architectures.build("llama", num_attention_heads=4, num_key_value_heads=2, **sizes)
    model.set_attn_implementation("sdpa")
    return model


@pytest.mark.parametrize(
    ("device", "dtype", "capability", "key_heads"),
    [
        ("cuda", torch.float32, (9, 0), 4),
        ("cuda", torch.float16, (7, 5), 4),
        ("cuda", torch.bfloat16, (8, 0), 2),
        ("cpu", torch.float32, None, 2),
    ],
)
def test_heads_are_ungrouped_where_no_fused_kernel_takes_them(
    monkeypatch, device, dtype, capability, key_heads
):
    """The model stays on the CPU, and is only borrowed as it would be on `device`."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    model = grouped_model().to(dtype)
    with SeenAttention() as during, live.eval_mode(model, torch.device(device), without_adapter=False):
        found = model(IDS).logits
    with SeenAttention() as afterwards:
        expected = model(IDS).logits
    assert (during.heads, afterwards.heads) == ({(4, key_heads, key_heads)}, {(4, 2, 2)})
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("seed", range(4))
def test_any_form_of_the_call_gives_what_pytorch_gives(seed):
    generator = torch.Generator().manual_seed(seed)
    query, key, value = (
        torch.randn(2, heads, 5, 8, generator=generator) for heads in (6, [1, 2, 3, 6][seed], 2)
    )
    mask = torch.randn(5, 5, generator=generator)
    calls = [
        lambda: scaled_dot_product_attention(query, key, value, mask, scale=0.7, enable_gqa=True),
        lambda: scaled_dot_product_attention(query, value=value, key=key, is_causal=True, enable_gqa=True),
        lambda: scaled_dot_product_attention(query, query, query, None, 0.0, True),
    ]
    with efficient_attention(CUDA, torch.float32):
        found = [call() for call in calls]
    torch.testing.assert_close(found, [call() for call in calls])


@pytest.mark.gpu
def test_float32_attention_never_stores_its_scores():
    window = 8192
    model = grouped_model(max_position_embeddings=window).cuda()
    scorer, texts = ppl.Scorer(model, window=window), reference.documents([window])
    scores_of_one_head = window * window * 4
    assert peak_extra_bytes(lambda: scorer.score(texts), CUDA) < scores_of_one_head / 2
    assert reference.largest_error(scorer, model) < 5e-4
