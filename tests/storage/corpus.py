"""A corpus of several chunks, the figures that plain logits give it, and ways to break off its run."""

import time
from functools import cache

import pyarrow.parquet as pq
import pytest
from torch.overrides import TorchFunctionMode

import ppl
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


class Batches(TorchFunctionMode):
    """Watches the calls of the op, one for each batch, and makes each batch seem to take a minute.

    So each is saved by itself. `before` is called with the count of batches that are done. `loads` is how
    many models are loaded meanwhile: each one's self-check calls the op once, which is no batch.
    """

    def __init__(self, before=lambda done: None, loads=0):
        self.before, self.tokens, self.count = before, 0, -loads
        self._clock = pytest.MonkeyPatch()

    def __enter__(self):
        monotonic = time.monotonic
        self._clock.setattr(time, "monotonic", lambda: monotonic() + 60 * max(self.count, 0))
        return super().__enter__()

    def __exit__(self, *error):
        self._clock.undo()
        return super().__exit__(*error)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if str(function).startswith("fused_logprobs.token_"):
            self.before(self.count)
            self.count += 1
            self.tokens += len(arguments[0]) if self.count > 0 else 0
        return function(*arguments, **(keywords or {}))


def watched(run, *arguments, loads=0, **keywords):
    """What `run` returns, and how many tokens it scored."""
    with Batches(loads=loads) as batches:
        return run(*arguments, **keywords), batches.tokens


def interrupted(run, after, loads=0):
    """How many tokens `run` had scored when Ctrl-C came, after so many batches."""

    def interrupt(done):
        if done == after:
            raise KeyboardInterrupt

    with Batches(interrupt, loads) as batches, pytest.raises(KeyboardInterrupt):
        run()
    return batches.tokens
