"""A kernel that is broken on the user's GPU stops the run, whichever kernel and tile it is."""

import pytest

import ppl
from fused_logprobs import chunked
from tests import tiny
from tests.model import reference

launch = pytest.importorskip("fused_logprobs.gpu.launch")
# Past the tile for few rows, which is the one that the check at load meets.
MANY_ROWS = reference.documents((40, 40))
JOBS = {
    "token_logprobs": lambda model: ppl.perplexity(model, MANY_ROWS, backend="triton"),
    "token_stats": lambda model: ppl.Scorer(model, backend="triton").tokens(MANY_ROWS[0]),
    "token_divergence": lambda model: ppl.compare(model, model, MANY_ROWS, backend="triton"),
}


@pytest.fixture
def model(monkeypatch):
    """The PyTorch path stands in for the kernels, which the interpreter would run slowly."""
    for name in JOBS:
        monkeypatch.setattr(launch, name, getattr(chunked, name))
    monkeypatch.setattr("fused_logprobs.backends._triton_obstacle", lambda *_: None)
    return tiny.model()


@pytest.mark.parametrize(
    ("kernel", "field"),
    [
        ("token_logprobs", None),
        ("token_stats", "logprob"),
        ("token_stats", "entropy"),
        ("token_divergence", "kl"),
        ("token_divergence", "base_logprob"),
    ],
)
def test_a_kernel_that_only_scoring_meets_is_checked_too(model, monkeypatch, kernel, field):
    def broken(*arguments):
        results = getattr(chunked, kernel)(*arguments)
        if field is not None or len(results) > 64:
            (results if field is None else getattr(results, field))[-1] -= 0.05
        return results

    JOBS[kernel](model)
    monkeypatch.setattr(launch, kernel, broken)
    with pytest.raises(ppl.PplError, match="triton backend disagrees"):
        JOBS[kernel](model)


def test_the_variance_is_checked_apart_from_the_other_statistics(model, monkeypatch):
    def broken(*arguments, variance=False):
        results = chunked.token_stats(*arguments, variance=variance)
        return results._replace(variance=1.1 * results.variance) if variance else results

    scorer = ppl.Scorer(model, backend="triton")
    monkeypatch.setattr(launch, "token_stats", broken)
    scorer.tokens(MANY_ROWS[0])
    with pytest.raises(ppl.PplError, match="triton backend disagrees"):
        list(scorer.documents(MANY_ROWS[:1], metrics="min-k++"))


def test_batches_of_one_size_are_checked_once(model, monkeypatch):
    scorer, checks = ppl.Scorer(model, backend="triton", batch_tokens=1), []
    right = chunked.token_logprobs
    monkeypatch.setattr(chunked, "token_logprobs", lambda *given: checks.append(None) or right(*given))
    scorer.score(reference.documents((12,) * 5))
    assert len(checks) == 1


def test_a_kernel_that_cannot_be_built_is_explained(model, monkeypatch):
    def unbuilt(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(launch, "token_logprobs", unbuilt)
    with pytest.raises(ppl.PplError, match=r'backend="torch".*C compiler'):
        ppl.Scorer(model, backend="triton")
