"""Whatever a model does at or after its head, the figures are those of its own logits."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ppl
from ppl.model import float32, heads
from tests import tiny
from tests.model import architectures, reference
from tests.model.shrinking import VOCABULARY
from tests.model.tails import with_tail

RAMP = torch.linspace(0.5, 1.5, VOCABULARY)
TAILS = {
    "widened": ("fused", lambda z, *_: z.float()),
    "scaled in place": ("fused", lambda z, *_: z.mul_(0.3)),
    "sliced": ("fused", lambda z, *_: z[..., :300]),
    "capped, then scaled": ("fused", lambda z, *_: 0.5 * 20 * torch.tanh(z / 20)),
    "clamped": ("replay", lambda z, *_: z.clamp(-20, 20)),
    "clamped beyond the sample": ("replay", lambda z, *_: z.clamp(max=500)),
    "sigmoid cap": ("replay", lambda z, *_: 30 * torch.sigmoid(z / 7.5)),
    "a scale for each token": ("replay", lambda z, *_: z * RAMP),
    "a faint bias": ("replay", lambda z, *_: z + RAMP / 100),
    "a forbidden token": ("replay", lambda z, *_: z.index_fill(-1, torch.tensor([5]), -torch.inf)),
    "normalized": ("replay", lambda z, *_: z.log_softmax(-1)),
    "negated": ("replay", lambda z, *_: -z),
    "a faint use of the position": (
        "logits",
        lambda z, *_: z + torch.arange(z.shape[1])[:, None] * RAMP / 100,
    ),
    "a faint use of the hidden state": ("logits", lambda z, hidden, _: z + hidden[..., :1] * RAMP / 100),
    "a bonus for repeating": ("logits", lambda z, _, ids: z + nn.functional.one_hot(ids, VOCABULARY) / 10),
    "a running mean": ("logits", lambda z, *_: z + z.cumsum(1) / 100),
}


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, output.numel() if isinstance(output, torch.Tensor) else 0)
        return output


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_takes_the_fastest_path_that_is_right(name):
    path, tail = TAILS[name]
    model = with_tail(tail)
    scorer = ppl.Scorer(model)
    assert scorer.score(reference.documents()).path == path
    assert reference.largest_error(scorer, model) < 1e-4


@pytest.mark.filterwarnings("ignore::ppl.PplWarning")
@pytest.mark.parametrize("name", TAILS)
def test_16_bits_hide_no_tail(name):
    path, tail = TAILS[name]
    assert ppl.Scorer(with_tail(tail, torch.bfloat16)).engine.head.name == path


@settings(max_examples=12)
@given(
    scale=st.floats(0.01, 2),
    cap=st.none() | st.floats(1, 100),
    width=st.integers(256, VOCABULARY),
    lengths=st.lists(st.integers(2, 40), min_size=1, max_size=5),
)
def test_any_scale_softcap_and_slice_is_fused(scale, cap, width, lengths):
    def tail(outputs, *_):
        logits = outputs[..., :width] * scale
        return logits if cap is None else cap * torch.tanh(logits / cap)

    model = with_tail(tail)
    scorer = ppl.Scorer(model)
    assert scorer.engine.head.name == "fused"
    assert reference.largest_error(scorer, model, reference.documents(lengths)) < 1e-4 * max(1, scale)


@pytest.mark.parametrize("name", ["capped, then scaled", "a forbidden token", "a running mean"])
def test_every_path_gives_the_same_statistics(name, monkeypatch):
    monkeypatch.setattr(heads, "_CHUNK_LOGITS", 1)
    model, (ids,) = with_tail(TAILS[name][1]), reference.documents((40,))
    logits = reference.own_logits(model, ids)
    tokens = ppl.Scorer(model).tokens(ids)
    assert tokens.entropy[1:] == pytest.approx(
        torch.special.entr(logits.softmax(-1)).sum(-1).tolist(), abs=1e-4
    )
    assert tokens.rank[1:] == (logits > logits[range(39), ids[1:]][:, None]).sum(-1).tolist()
    greedy = [ids[0], int(logits[0].argmax())]
    assert ppl.Scorer(model).tokens(greedy).rank[1] == 0


@pytest.mark.parametrize("name", ["widened", "clamped", "a running mean"])
def test_any_two_paths_give_the_kl_divergence(name):
    base, other = architectures.build("gemma2"), with_tail(TAILS[name][1])
    texts = reference.documents()
    p, q = (
        torch.cat([reference.own_logits(it, ids) for ids in texts]).log_softmax(-1) for it in (base, other)
    )
    assert ppl.compare(base, other, texts).kl == pytest.approx(
        float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-5
    )


def test_a_replay_never_holds_a_batchs_logits(monkeypatch):
    vocabulary, rows = 20_000, 100
    monkeypatch.setattr(heads, "_CHUNK_LOGITS", rows * vocabulary)
    model = architectures.build("llama", vocab_size=vocabulary)
    model.lm_head.register_forward_hook(lambda _, __, outputs: outputs.clamp(max=20))
    scorer, texts = ppl.Scorer(model), reference.documents([128] * 8)
    with LargestTensor() as largest:
        assert scorer.score(texts).path == "replay"
    assert largest.elements == rows * vocabulary
    assert reference.largest_error(scorer, model, texts[:2]) < 1e-4


@pytest.mark.parametrize("name", ["widened", "a scale for each token"])
def test_a_16_bit_head_gives_unrounded_logits(name):
    tail = TAILS[name][1]
    model, (ids,) = with_tail(tail, torch.bfloat16), reference.documents((40,))
    with torch.no_grad():
        hidden = model.model(torch.tensor([ids[:-1]])).last_hidden_state[0].double()
        exact = -tail(hidden @ model.lm_head.weight.double().T).log_softmax(-1)[range(39), ids[1:]].numpy()
    assert np.abs(reference.own_nll(model, [ids]) - exact).max() > 0.01
    with warnings.catch_warnings():
        warnings.simplefilter("error", ppl.PplWarning)
        scorer = ppl.Scorer(model)
    assert reference.our_nll(scorer, [ids]) == pytest.approx(exact, abs=1e-4)
    assert "logits=" not in scorer.score([ids]).signature


class MatmulHead(nn.Linear):
    def forward(self, hidden):
        return (hidden @ self.weight.T).float()


def test_logits_that_stay_rounded_are_warned_of_and_signed():
    model = architectures.build("llama").bfloat16()
    model.lm_head.__class__ = MatmulHead
    with pytest.warns(ppl.PplWarning, match="bfloat16 logits"):
        result = ppl.perplexity(model, reference.documents())
    assert result.path == "replay"
    assert "logits=bfloat16" in result.signature


def test_a_scale_is_not_read_through_a_cast_that_rounds_it():
    with pytest.warns(ppl.PplWarning, match="bfloat16 logits"):
        scorer = ppl.Scorer(with_tail(lambda z, *_: (z * 0.3).bfloat16().float(), torch.bfloat16))
    assert scorer.engine.head.name == "replay"


def test_a_faint_change_to_a_linear_heads_forward_is_not_fused():
    model = architectures.build("llama").bfloat16()
    head = model.lm_head
    head.forward = lambda hidden: nn.functional.linear(hidden, head.weight) * 1.01
    assert ppl.Scorer(model).engine.head.name == "replay"


def test_a_tied_head_is_fused():
    model = tiny.model()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    scorer = ppl.Scorer(model)
    assert scorer.engine.head.name == "fused"
    assert reference.largest_error(scorer, model) < 1e-4


def test_a_float64_model_is_replayed():
    model = tiny.model().double()
    assert reference.largest_error(ppl.Scorer(model), model) < 1e-5


def test_the_head_of_a_plain_module_is_found():
    torch.manual_seed(0)
    model, (ids,) = (
        nn.Sequential(nn.Embedding(256, 8), nn.Tanh(), nn.Linear(8, 256)),
        reference.documents((30,)),
    )
    expected = nn.functional.cross_entropy(model(torch.tensor(ids[:-1])), torch.tensor(ids[1:]))
    result = ppl.perplexity(model, [ids])
    assert (result.path, result.mean_nll) == ("fused", pytest.approx(expected.item(), abs=1e-5))


def test_a_model_whose_rows_affect_each_other_is_not_batched():
    model = architectures.build("llama")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * (1 + len(hidden) / 10))
    assert reference.largest_error(ppl.Scorer(model), model) < 1e-4


def test_a_noisy_body_does_not_cost_the_fused_path():
    """Some GPU kernels add in no fixed order."""
    model, generator = architectures.build("llama"), torch.Generator().manual_seed(0)
    model.model.norm.register_forward_hook(
        lambda _, __, hidden: hidden + 1e-3 * torch.randn(hidden.shape, generator=generator)
    )
    assert ppl.Scorer(model).engine.head.name == "fused"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_kernel_is_caught_at_load(dtype, monkeypatch):
    right = heads.token_logprobs
    monkeypatch.setattr(heads, "token_logprobs", lambda *given, **named: right(*given, **named) - 0.05)
    with pytest.raises(ppl.PplError, match="torch backend disagrees"):
        ppl.Scorer(architectures.build("llama").to(dtype))


@given(rows=st.integers(1, 5), width=st.integers(1, 40), has_bias=st.booleans())
def test_a_linear_layer_is_widened_block_by_block(rows, width, has_bias):
    generator = torch.Generator().manual_seed(width)
    hidden, weight, bias = (
        torch.randn(shape, generator=generator).bfloat16() for shape in ((rows, 8), (width, 8), (width,))
    )
    expected = hidden.double() @ weight.double().T + has_bias * bias.double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fused_logprobs.chunked.matmuls.WIDENED_ELEMENTS", 56)
        actual = float32.linear(hidden, weight, bias if has_bias else None)
    assert torch.allclose(actual.double(), expected, atol=1e-5)
