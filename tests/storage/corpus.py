"""A corpus of several units, the figures that plain logits give it, and ways to break off its run."""

from functools import cache

import pyarrow.parquet as pq
import pytest

import ppl
from ppl.scoring import loop
from tests import tiny

SHORT = [tiny.prose(1 + seed * 7 % 40, seed) if seed % 17 else "" for seed in range(230)]
TEXTS = [*SHORT[:100], tiny.prose(2500), *SHORT[100:]]


def scorer(model=None, **options):
    return ppl.Scorer(model or tiny.model(), tiny.tokenizer(), **options)


@cache
def expected():
    """Each document's NLL and count of scored tokens."""
    model, tokenizer = tiny.model(), tiny.tokenizer()
    return [tiny.plain_sliding(model, tokenizer(text).input_ids, 64, 32) for text in TEXTS]


def assert_whole(folder, result):
    nll, tokens = zip(*expected(), strict=True)
    rows = pq.read_table(folder / "documents.parquet").to_pydict()
    assert (rows["index"], rows["tokens"]) == (list(range(len(TEXTS))), list(tokens))
    assert rows["nll"] == pytest.approx(nll, rel=1e-5)
    assert (result["nll"], result["tokens"]) == (pytest.approx(sum(nll), rel=1e-6), sum(tokens))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def after_each_batch(patch, action):
    """Each batch is saved by itself, and `action` gets the count of batches begun so far."""
    launch, launched = loop.Loop._launch, []

    def counting(*arguments):
        action(len(launched))
        launched.append(launch(*arguments))
        return launched[-1]

    patch.setattr(loop, "_FETCH_SECONDS", 0)
    patch.setattr(loop.Loop, "_launch", counting)
    return launched


def interrupted(run, batches):
    """How many tokens `run` had scored when Ctrl-C came."""

    def interrupt(done):
        if done == batches:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        launched = after_each_batch(patch, interrupt)
        run()
    return tokens_in(launched)


def tokens_in(launched):
    return sum(len(batch.columns["token"]) for batch in launched)
