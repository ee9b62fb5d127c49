"""Windows beyond the context that a model's config states."""

import pytest

import ppl
from tests.model import architectures, reference
from tests.model.state import snapshot

pytestmark = pytest.mark.filterwarnings(
    "ignore:The loss is above", "error:.*above the model's context:ppl.PplWarning"
)


def llama(context=32, **rope):
    rope = {"rope_theta": 1e4} | rope
    return architectures.build("llama", max_position_embeddings=context, rope_parameters=rope)


@pytest.mark.parametrize(
    ("settings", "widest"),
    [
        ({}, 32),
        ({"rope_type": "linear", "factor": 2.0}, 64),
        ({"rope_type": "dynamic", "factor": 2.0}, 64),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}, 64),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "context": 64}, 64),
    ],
    ids=str,
)
def test_scaling_widens_the_context_and_a_window_past_it_runs_with_a_warning(settings, widest):
    model, texts = llama(**settings), reference.documents((80,))
    assert ppl.Scorer(model, window=widest).run.rules.window == widest
    with pytest.warns(ppl.PplWarning, match=rf"context \({widest} tokens\).*`window`"):
        scorer = ppl.Scorer(model, window=80)
    assert reference.largest_error(scorer, model, texts) < 1e-4


def test_under_dynamic_rope_no_window_changes_another():
    texts, rope = reference.documents((64, 61, 50, 33, 20)), {"rope_type": "dynamic", "factor": 4.0}
    model = llama(**rope)
    # The model itself remembers its longest input, so each reference is a fresh one.
    expected = [nll for ids in texts for nll in reference.own_nll(llama(**rope), [ids])]
    reference.own_nll(model, reference.documents((100,)))
    before = snapshot(model), model.model.rotary_emb.max_seq_len_cached
    assert reference.our_nll(ppl.Scorer(model, window=64), texts) == pytest.approx(expected, abs=1e-4)
    assert (snapshot(model), model.model.rotary_emb.max_seq_len_cached) == before
