"""The self-checks see a fault behind a large common offset, and take no rounding for one."""

import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM

import ppl
from ppl.model import prefill
from tests.model import architectures, reference

TASK = reference.branching()


def with_an_offset(dtype):
    """Its logits are near 300, with a spread of about 15."""
    model = architectures.build("llama")
    model.lm_head.bias = torch.nn.Parameter(torch.full((320,), 300.0))
    return model.to(dtype)


def pythia(dtype):
    """Its logits are near 1,000, but for those of the tokens that it never saw, and it magnifies rounding."""
    return AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-70m", dtype=dtype)


EVERY_MODEL = pytest.mark.parametrize("make", [with_an_offset, pytest.param(pythia, marks=pytest.mark.hub)])


@pytest.fixture
def forks_only(monkeypatch):
    monkeypatch.setattr(prefill, "longest_packed", lambda model: 0)


def fault_after_sharing(model):
    scorer = ppl.Scorer(model, bos="never")
    with warnings.catch_warnings(action="ignore"), reference.body_inputs(model) as shapes:
        scorer.score(TASK)
    fault = scorer.engine.prefiller.fault
    assert fault or sum(rows * width for rows, width in shapes) < sum(map(len, TASK)) / 2
    return fault


@EVERY_MODEL
@pytest.mark.usefixtures("forks_only")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_cache_passes_and_one_with_its_rows_mixed_up_does_not(make, dtype, monkeypatch):
    model, fork_cache = make(dtype), prefill.fork_cache
    assert fault_after_sharing(model) is None
    monkeypatch.setattr(prefill, "fork_cache", lambda cache, rows: fork_cache(cache, 0 * rows))
    assert "logits differ" in fault_after_sharing(model)


@EVERY_MODEL
def test_a_model_that_sees_later_tokens_is_refused_in_16_bits(make):
    model = make(torch.bfloat16)
    model.get_input_embeddings().register_forward_hook(lambda *call: call[2] + 0.05 * call[2].roll(-1, 1))
    with pytest.raises(ppl.PplError, match="sees later ones"):
        ppl.Scorer(model)


@pytest.mark.usefixtures("forks_only")
@pytest.mark.parametrize(("positions", "passes"), [(1, True), (3, False)])
def test_one_noisy_position_does_not_end_sharing_in_16_bits(positions, passes):
    def spoil(_, __, hidden):
        """In a real branch that is read again whole."""
        if hidden.shape[1] > 100:
            hidden[:, -positions:] *= -1

    model = architectures.build("llama").bfloat16()
    model.model.norm.register_forward_hook(spoil)
    assert (fault_after_sharing(model) is None) == passes
