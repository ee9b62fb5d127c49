"""A new engine and a new metric each take one file, and then work across processes and in a resumed run."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

import ppl
from ppl.api.running import Outputs, score_corpus
from tests import tiny
from tests.extending.toy_engine import MeanEngine
from tests.extending.toy_metric import WeightedEntropy
from tests.scoring.test_processes import in_processes
from tests.storage.corpus import TEXTS, interrupted, watched

TOKENIZER = tiny.tokenizer()


def plain_scores(ids):
    """Each scored token's loss and entropy, in windows of 64 that move by 32, one token at a time."""
    embeddings, scores = MeanEngine().embeddings.double(), []
    for at in range(1, len(ids)):
        start = 0 if at < 64 else (at // 32 - 1) * 32
        logprobs = (embeddings @ embeddings[ids[start:at]].mean(0)).log_softmax(0)
        scores.append((-logprobs[ids[at]], -(logprobs.exp() * logprobs).sum()))
    return np.array(scores).reshape(-1, 2).T


def score(out, distributed=False, engine=None):
    scorer = ppl.Scorer(engine or MeanEngine(), TOKENIZER, distributed=distributed, batch_tokens=512)
    outputs = replace(Outputs(out), metrics=[WeightedEntropy()])
    return score_corpus(scorer.run.corpus(TEXTS), [scorer.run], scorer.options, outputs)


def in_each_process(rank, out, batches):
    return score(out, distributed=True).to_dict()


def assert_right(folder, nll):
    rows, expected = pq.read_table(folder / "documents.parquet").to_pydict(), []
    for ids in TOKENIZER(TEXTS).input_ids:
        losses, entropies = plain_scores(ids)
        metric = np.average(entropies, weights=np.arange(1, len(ids))) if len(losses) else np.nan
        expected.append((losses.sum(), metric))
    losses, metrics = zip(*expected, strict=True)
    assert rows["nll"] == pytest.approx(losses, rel=1e-4)
    assert np.array(rows["weighted_entropy"], float) == pytest.approx(metrics, rel=1e-4, nan_ok=True)
    assert nll == pytest.approx(sum(losses), rel=1e-5)


def test_they_resume_and_refuse_another_engines_folder(tmp_path):
    before = interrupted(lambda: score(tmp_path), after=12)
    with pytest.raises(ppl.PplError, match="its seed differs"):
        score(tmp_path, engine=MeanEngine(1))
    result, after = watched(score, tmp_path)
    assert before > 0
    assert before + after == result.tokens
    assert_right(tmp_path, result.nll)


def test_two_processes_finish_what_one_began(tmp_path):
    interrupted(lambda: score(tmp_path / "run"), after=12)
    first, second = in_processes(2, in_each_process, tmp_path)
    assert first == second
    assert_right(tmp_path / "run", first["nll"])


def test_the_engine_is_compared_and_saved_as_a_reference_like_any_other(tmp_path):
    texts, model = TEXTS[:20], tiny.model()
    live = ppl.compare(MeanEngine(), model, texts, tokenizer=TOKENIZER)
    assert live.base.nll == pytest.approx(
        sum(plain_scores(ids)[0].sum() for ids in TOKENIZER(texts).input_ids)
    )
    ppl.perplexity(MeanEngine(), texts, tokenizer=TOKENIZER, out=tmp_path, save_reference=True)
    assert ppl.compare(tmp_path, model, texts).kl == pytest.approx(live.kl, rel=1e-5)
