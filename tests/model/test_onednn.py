"""Linear layers through oneDNN give what PyTorch's own give."""

import pytest
import torch
from torch.nn.functional import linear
from torch.profiler import profile

import ppl
from fused_logprobs.chunked.onednn import is_enabled
from ppl.model import onednn
from tests.model import architectures, reference

pytestmark = pytest.mark.skipif(not is_enabled(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def at_any_size_on_any_cpu(monkeypatch):
    monkeypatch.setattr(onednn, "LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(onednn, "_is_amd", lambda: True)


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


@pytest.mark.parametrize("name", TAKEN | LEFT)
@torch.no_grad()
def test_every_form_of_call_gives_pytorchs_answer(name):
    torch.manual_seed(0)
    call, operands = (TAKEN | LEFT)[name], (torch.randn(6, 8), torch.randn(5, 8), torch.randn(5))
    with onednn.OneDnnLinears():
        answer, calls = with_onednn_calls(lambda: call(*operands))
    torch.testing.assert_close(answer, call(*operands))
    assert calls == (name in TAKEN)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mamba"])
def test_a_body_goes_through_onednn_and_matches_its_own_logits(model_type):
    model = architectures.build(model_type)
    scorer = ppl.Scorer(model)
    _, calls = with_onednn_calls(lambda: scorer.model.path.states(torch.tensor(reference.documents((8,)))))
    assert calls >= 2 * model.config.num_hidden_layers
    assert reference.largest_error(scorer, model) < 1e-4


def test_pytorchs_switch_turns_it_off(monkeypatch):
    path = ppl.Scorer(architectures.build("llama")).model.path
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert with_onednn_calls(lambda: path.states(torch.tensor(reference.documents((8,)))))[1] == 0


@torch.no_grad()
def test_onednn_meets_few_shapes_since_it_keeps_memory_for_each():
    with onednn.OneDnnLinears(), profile(record_shapes=True) as profiler:
        for length in range(1, 33):
            linear(torch.ones(2, length, 8), torch.ones(5, 8))
    shapes = {str(it.input_shapes) for it in profiler.events() if it.name == "mkldnn::_linear_pointwise"}
    assert len(shapes) == 2
