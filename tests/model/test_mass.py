"""The summed probability of a set of tokens, against the model's own logits."""

import math

import pytest
import torch

import ppl
from ppl.model.heads import LogitsHead
from tests import tiny
from tests.model.architectures import build

IDS = torch.arange(5, 25)[None]


def biased():
    """Its logits are far below 0, as GPT-2's are, and it rules out the first columns."""
    model = tiny.model()
    model.lm_head.bias = torch.nn.Parameter(
        (torch.linspace(-2, 2, 320) - 100).index_fill(0, torch.arange(4), -math.inf)
    )
    return model


def softcapped():
    """With so low a cap, a column that is masked before it would still count for much."""
    model = build("gemma2")
    model.config.final_logit_softcapping = 1.5
    return model


@pytest.mark.parametrize(
    ("make", "backend"),
    [(tiny.model, "torch"), (biased, "torch"), (softcapped, "torch"), (biased, "triton"), (biased, "logits")],
)
@torch.no_grad()
def test_the_mass_is_that_of_the_models_own_logits(make, backend):
    model = make().to("cuda" if torch.cuda.is_available() else "cpu")
    checked = ppl.Scorer(model, backend=backend.replace("logits", "torch")).engine
    head, states = checked.head, checked.forward.head_inputs
    assert head.name == "fused"
    if backend == "logits":
        head, states = LogitsHead(head.width, "torch"), checked.forward.logits
    ids, is_member = IDS.to(model.device), torch.arange(head.width) % 3 != 1
    logprobs = model(ids).logits[0].double().log_softmax(-1)
    expected = logprobs.cpu()[:, is_member].logsumexp(-1)
    # The first few are among the columns that the bias rules out.
    targets = torch.arange(ids.shape[1], device=model.device)
    found = head.log_mass(states(ids)[0], is_member.numpy(), targets, logprobs.diagonal().float())
    assert found.tolist() == pytest.approx(expected.tolist(), abs=5e-5)
