"""The op as PyTorch sees it."""

import pytest
import torch

from fused_logprobs import logit_logprobs, reference, token_divergence, token_logprobs, token_stats
from tests.op.support import draw

OPERATORS = torch.ops.fused_logprobs


@pytest.mark.parametrize(
    "name",
    ["token_logprobs", "token_stats", "token_stats_with_variance", "token_divergence", "logit_logprobs"],
)
def test_opcheck_passes(backend, name):
    hidden, head, targets = map(backend.move, draw(3, 16, 16, bias=True))
    side = (hidden, head.weight, head.bias, 0.5, 30.0)
    operands = {"token_divergence": side * 2, "logit_logprobs": (hidden[None],)}.get(name, side)
    report = torch.library.opcheck(getattr(OPERATORS, name).default, (*operands, targets, -100, backend.name))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_function_compiles_into_one_graph(device):
    def figures(hidden, weight, targets):
        return [
            token_logprobs(hidden, weight, targets),
            token_stats(hidden, weight, targets).logprob,
            token_stats(hidden, weight, targets, variance=True).logprob,
            token_divergence(hidden, weight, hidden, 2 * weight, targets).base_logprob,
            logit_logprobs(hidden @ weight.T, targets),
        ]

    # Inductor needs a C++ compiler on a CPU, and adds nothing to the tracing that is tested here.
    compiled = torch.compile(figures, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for rows in 5, 9:
        hidden, head, targets = draw(rows, 50, 16)
        expected = reference.token_logprobs(hidden, head, targets).float()
        for found in compiled(hidden.to(device), head.weight.to(device).requires_grad_(), targets.to(device)):
            torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)


def test_backward_says_that_the_op_is_forward_only():
    hidden, head, targets = draw(3, 16, 16)
    logprobs = token_logprobs(hidden, torch.nn.Parameter(head.weight), targets)
    with pytest.raises(RuntimeError, match="forward only"):
        logprobs.sum().backward()
