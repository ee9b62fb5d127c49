import math

import pytest
import torch

from fused_logprobs import logit_logprobs, reference
from tests.op.support import DTYPES, assert_within, bound


def draw_logits(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    logits = (8 * torch.randn(shape, generator=generator) - 100).to(dtype)
    return logits, torch.randint(shape[-1], shape[:-1], generator=generator)


def check(backend, logits, targets):
    found = backend(logit_logprobs, logits, targets)
    assert_within(found, reference.logit_logprobs(logits, targets), bound(logits))
    assert (found <= 0).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_shifted_logits_are_within_the_bound(backend, dtype):
    logits, targets = draw_logits(2, 4, 9001, dtype=dtype)
    targets[0, 2] = -100
    check(backend, logits[:, :-1], targets[:, 1:])


@pytest.mark.parametrize("shape", [(5,), (3, 1), (0, 7), (2, 0, 7), (2, 1, 3, 50)], ids=str)
def test_any_leading_shape(backend, shape):
    check(backend, *draw_logits(*shape))


def test_transposed_logits(backend):
    logits, targets = draw_logits(5, 300)
    check(backend, logits.T.contiguous().T, targets)


def test_a_rare_target_stays_finite_in_float16(backend):
    logits = torch.tensor([[0.0, -20.0]], dtype=torch.float16)
    assert backend(logit_logprobs, logits, torch.tensor([1])).item() == pytest.approx(-20)


def test_minus_infinity_rules_tokens_out_and_nan_stays(backend):
    logits, _ = draw_logits(3, 5000)
    logits[:, :4500] = -math.inf
    targets = torch.tensor([0, 4700, 4999])
    check(backend, logits, targets)
    logits[1, 9] = math.nan
    assert backend(logit_logprobs, logits, targets).isnan().tolist() == [False, True, False]
