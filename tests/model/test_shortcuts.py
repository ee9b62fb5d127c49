"""The shortcuts through a body on a CPU give what PyTorch's own functions give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, linear, scaled_dot_product_attention
from torch.profiler import profile

import ppl
from fused_logprobs.chunked import autotuning, onednn
from ppl.model import cpu_attention, shortcuts
from tests.model import architectures, reference

needs_onednn = pytest.mark.skipif(not onednn.is_enabled(), reason="needs oneDNN")


@pytest.fixture(autouse=True, scope="module")
def at_any_size_on_any_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "LEAST_MULTIPLICATIONS", 1)
        patch.setattr(onednn, "LEAST_ROWS", 1)
        patch.setattr(shortcuts, "LEAST_MULTIPLICATIONS", 1)
        patch.setattr(cpu_attention, "QUERY_BLOCK", 4)
        patch.setattr(cpu_attention, "CAUSAL_BLOCK", 24)
        patch.setattr(cpu_attention, "LEAST_QUERIES", 1)
        patch.setattr(autotuning.Autotuner, "rival_wins", lambda _: True)
        yield


def with_onednn_calls(function):
    with profile() as profiler:
        answer = function()
    return answer, sum(event.name == "mkldnn::_linear_pointwise" for event in profiler.events())


def under_autocast(x, w, b):
    with torch.autocast("cpu", torch.bfloat16):
        return linear(x, w, b)


def with_gradients(x, w, b):
    with torch.enable_grad():
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(linear(leaf, w, b).sum(), leaf)[0]


TAKEN = {
    "linear": lambda x, w, b: linear(x, w, b),
    "no bias": lambda x, w, b: linear(x, w),
    "four dimensions": lambda x, w, b: linear(x.view(1, 2, 3, 8), w, None),
    "a strided input": lambda x, w, b: linear(x.view(2, 3, 8).transpose(0, 1)[::2], w, b),
    "a repeated input": lambda x, w, b: linear(x[:1].expand(6, 8), w, b),
    "part of a weight": lambda x, w, b: linear(x, w[2:], b[2:]),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T.contiguous()),
}
LEFT = {
    "a strided weight": lambda x, w, b: linear(x[:, ::2], w[:, ::2], b),
    "a strided bias": lambda x, w, b: linear(x, w[:3], b[::2]),
    "a vector of weights": lambda x, w, b: linear(x, w[0]),
    "a sparse weight": lambda x, w, b: linear(x, w.to_sparse()),
    "one row": lambda x, w, b: linear(x[0], w, b),
    "no rows": lambda x, w, b: linear(x[:0], w, b),
    "a named bias": lambda x, w, b: linear(x, w, bias=b),
    "float64": lambda x, w, b: linear(x.double(), w.double()),
    "addmm with a scale": lambda x, w, b: torch.addmm(b, x, w.T, alpha=2),
    "addmm onto a matrix": lambda x, w, b: torch.addmm(x[:, :5], x, w.T),
    "autocast": under_autocast,
    "gradients": with_gradients,
}


@needs_onednn
@pytest.mark.parametrize("name", TAKEN | LEFT)
@torch.no_grad()
def test_every_form_of_call_gives_pytorchs_answer(name):
    torch.manual_seed(0)
    call, operands = (TAKEN | LEFT)[name], (torch.randn(6, 8), torch.randn(5, 8), torch.randn(5))
    with shortcuts.Shortcuts():
        answer, calls = with_onednn_calls(lambda: call(*operands))
    torch.testing.assert_close(answer, call(*operands))
    assert calls == (name in TAKEN)


@needs_onednn
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mamba"])
def test_a_body_goes_through_onednn_and_matches_its_own_logits(model_type):
    model = architectures.build(model_type)
    scorer = ppl.Scorer(model)
    _, calls = with_onednn_calls(
        lambda: scorer.engine.forward.head_inputs(torch.tensor(reference.documents((8,))))
    )
    assert calls >= 2 * model.config.num_hidden_layers
    assert reference.largest_error(scorer, model) < 1e-4


def test_pytorchs_switch_turns_it_off(monkeypatch):
    model = ppl.Scorer(architectures.build("llama")).engine
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert (
        with_onednn_calls(lambda: model.forward.head_inputs(torch.tensor(reference.documents((8,)))))[1] == 0
    )


@needs_onednn
@torch.no_grad()
def test_onednn_meets_few_shapes_since_it_keeps_memory_for_each():
    with shortcuts.Shortcuts(), profile(record_shapes=True) as profiler:
        for length in range(1, 33):
            linear(torch.ones(2, length, 8), torch.ones(5, 8))
    shapes = {str(it.input_shapes) for it in profiler.events() if it.name == "mkldnn::_linear_pointwise"}
    assert len(shapes) == 2


def test_a_layer_stays_with_pytorch_where_onednn_is_no_faster(monkeypatch):
    monkeypatch.setattr(autotuning.Autotuner, "rival_wins", lambda _: False)
    model = ppl.Scorer(architectures.build("gpt2")).engine
    assert (
        with_onednn_calls(lambda: model.forward.head_inputs(torch.tensor(reference.documents((8,)))))[1] == 0
    )


@torch.no_grad()
def test_gelu_is_the_tanh_formula_to_rounding():
    extremes = torch.tensor([0, 1e-30, 50, 1e15, 1e30])
    input = torch.cat([torch.linspace(-12, 12, 1001), extremes, -extremes])
    with shortcuts.Shortcuts(), profile() as profiler:
        found = gelu(input, approximate="tanh")
    assert "aten::gelu" not in {event.name for event in profiler.events()}
    torch.testing.assert_close(found, gelu(input.double(), approximate="tanh").float(), rtol=1e-6, atol=1e-7)


def test_gpt2_gets_its_gelu_back_even_after_an_error_and_keeps_one_that_its_owner_set():
    model = architectures.build("gpt2")
    own, other = (block.mlp.act for block in model.transformer.h[:2])
    own.forward = torch.relu
    scorer = ppl.Scorer(model)
    assert reference.largest_error(scorer, model) < 1e-4
    with model.transformer.ln_f.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scorer.engine.forward.head_inputs(torch.tensor(reference.documents((8,))))
    assert (vars(own)["forward"], vars(other).get("forward")) == (torch.relu, None)


@given(
    length=st.integers(1, 30),
    window=st.integers(1, 30),
    padding=st.integers(0, 9),
    mask_heads=st.sampled_from([1, 4]),
    key_heads=st.sampled_from([2, 4]),
)
@torch.no_grad()
def test_attention_under_a_mask_gives_pytorchs_answer(length, window, padding, mask_heads, key_heads):
    generator = torch.Generator().manual_seed(length)
    inputs = [torch.randn(2, heads, length, 8, generator=generator) for heads in (4, key_heads, key_heads)]
    mask = torch.ones(2, mask_heads, length, length).tril().triu(1 - window).bool()
    # Some queries see nothing, and one head of one sequence sees further back than the rest.
    mask[..., :padding] = False
    mask[1, -1, -1, length // 2] = True
    options = {"attn_mask": mask, "scale": 0.7, "enable_gqa": True}
    with shortcuts.Shortcuts():
        found = scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(found, scaled_dot_product_attention(*inputs, **options))


def test_a_sliding_window_scores_few_pairs_and_matches_its_own_logits():
    model, texts = architectures.build("mistral", sliding_window=6), reference.documents((41,))
    scorer = ppl.Scorer(model)
    with profile(record_shapes=True) as profiler:
        scorer.engine.forward.head_inputs(torch.tensor(texts))
    calls = [it.input_shapes for it in profiler.events() if it.name == "aten::scaled_dot_product_attention"]
    # A block of 4 queries, and the 5 keys before its first.
    assert max(key[-2] for _, key, *_ in calls) == 9
    assert reference.largest_error(scorer, model, texts) < 1e-4


@needs_onednn
@given(
    length=st.integers(49, 140),
    key_heads=st.sampled_from([1, 2, 4]),
    scale=st.sampled_from([None, 0.7, 8.0]),
    offset=st.sampled_from([0, 12, -12]),
)
@torch.no_grad()
def test_causal_attention_matches_float64_even_where_exponentials_overflow(length, key_heads, scale, offset):
    generator = torch.Generator().manual_seed(length)
    query, key, value = (
        torch.randn(2, length, heads, 8, generator=generator).transpose(1, 2)
        for heads in (4, key_heads, key_heads)
    )
    # From the middle on, every score of a row is huge, or every one is tiny.
    query[..., length // 2 :, 0], key[..., 0] = offset, 30
    options = {"is_causal": True, "scale": scale, "enable_gqa": True}
    with shortcuts.Shortcuts():
        found, calls = with_onednn_calls(lambda: scaled_dot_product_attention(query, key, value, **options))
    exact = scaled_dot_product_attention(query.double(), key.double(), value.double(), **options)
    usual = scaled_dot_product_attention(query, key, value, **options)
    assert calls
    assert (found - exact).abs().max() <= 1e-6 + 8 * (usual - exact).abs().max()


def test_a_torch_without_onednns_private_ops_takes_the_plain_matmul(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object(), raising=False)
    model = architectures.build("llama")
    assert reference.largest_error(ppl.Scorer(model), model, reference.documents((100,))) < 1e-4
