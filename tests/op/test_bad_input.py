import math

import pytest
import torch

from fused_logprobs import (
    Head,
    InputError,
    chunked,
    logit_logprobs,
    token_divergence,
    token_logprobs,
    token_stats,
)
from tests.op.support import draw

HIDDEN, HEAD, TARGETS = draw(4, 10, 8)
WEIGHT = HEAD.weight


@pytest.mark.parametrize("function", [token_logprobs, token_stats])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((HIDDEN, WEIGHT.T, TARGETS), r"shape \(8, 10\), but hidden needs \(V, 8\)"),
        ((HIDDEN, WEIGHT[:0], TARGETS), "V at least 1"),
        ((HIDDEN, HEAD, TARGETS[1:]), "nothing is shifted"),
        ((HIDDEN, Head(WEIGHT, torch.zeros(9)), TARGETS), r"bias has shape \(9,\)"),
        ((HIDDEN, Head(WEIGHT, scale=math.nan), TARGETS), "scale is nan"),
        ((HIDDEN, Head(WEIGHT, softcap=-1), TARGETS), "softcap is -1"),
        ((HIDDEN, torch.nn.Linear(8, 10), TARGETS), "head is a Linear"),
        ((HIDDEN.double(), HEAD, TARGETS), "hidden is torch.float64"),
        ((HIDDEN, WEIGHT.to(torch.int8), TARGETS), "weight is torch.int8"),
        ((HIDDEN, HEAD, TARGETS.float()), "token ids are integers"),
        ((HIDDEN, HEAD, [1, 2, 3, 4]), "targets is a list"),
        ((HIDDEN, WEIGHT.to("meta"), TARGETS), "weight is on meta but targets is on cpu"),
        ((HIDDEN, HEAD, torch.tensor([0, 10, 0, 0])), "Target 10 is outside the vocabulary of 10"),
        ((HIDDEN, HEAD, torch.tensor([0, -1, 0, 0])), "Target -1 is outside"),
    ],
)
def test_the_message_names_the_cause(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)


def test_divergence_names_the_side_at_fault_and_needs_targets_in_both_heads():
    with pytest.raises(InputError, match=r"base_head\.weight has shape"):
        token_divergence(HIDDEN, WEIGHT.T, HIDDEN, HEAD, TARGETS)
    with pytest.raises(InputError, match="Target 7 is outside the vocabulary of 5"):
        token_divergence(HIDDEN, HEAD, HIDDEN, WEIGHT[:5], torch.tensor([0, 7, 0, 0]))


def test_stored_logits_are_checked_too():
    with pytest.raises(InputError, match="Target 8 is outside"):
        logit_logprobs(HIDDEN, torch.tensor([0, 8, 0, 0]))
    with pytest.raises(InputError, match="logits has shape"):
        logit_logprobs(HIDDEN, TARGETS[1:])


def test_an_unknown_backend_is_refused():
    with pytest.raises(InputError, match='Unknown backend "cuda"'):
        token_logprobs(HIDDEN, HEAD, TARGETS, backend="cuda")


def test_where_targets_cannot_be_checked_a_stray_one_gives_nan(backend):
    """A GPU would need a sync to check them. Calling below the check shows a CPU what a GPU does."""
    implementation = chunked if backend.name == "torch" else pytest.importorskip("fused_logprobs.gpu.launch")
    hidden, head = backend.move(HIDDEN), backend.move(HEAD)
    # The last would be 3 in 32 bits.
    targets = backend.move(torch.tensor([3, 10, -1, 2**32 + 3]))
    divergence = implementation.token_divergence(hidden, head, hidden, head.columns(0, 9), targets, -100)
    for logprob in (
        implementation.token_logprobs(hidden, head, targets, -100),
        implementation.token_stats(hidden, head, targets, -100).logprob,
        implementation.logit_logprobs(hidden[None], targets, -100),
        divergence.base_logprob,
        divergence.logprob,
    ):
        assert logprob.isnan().tolist() == [False, True, True, True]
