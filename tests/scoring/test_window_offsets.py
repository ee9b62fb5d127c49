"""Where the text that the model read before each token begins."""

import pytest

import ppl
from ppl.api.flow import flow, started, to_end
from ppl.scoring.token_table import TokenTable
from tests import tiny
from tests.model.reference import Recorder


@pytest.mark.parametrize("bos", ["never", "window"])
def test_the_window_offset_is_that_of_the_first_token_of_context(bos):
    texts, tokenizer, recorder = ["the cold river " * 5, "a penguin reads " * 4], tiny.tokenizer(), Recorder()
    run = ppl.Scorer(tiny.model(), tokenizer, window=8, stride=5, bos=bos).run
    with started(run.corpus(texts), [run]) as job:
        to_end(flow(job, [recorder]))
    scores = TokenTable.concatenate([scored.scores for scored in recorder.scored])
    offsets = tokenizer(texts, return_offsets_mapping=True).offset_mapping
    firsts = scores["position"] - scores["context"] + (bos == "window")
    expected = [
        offsets[document][first][0] for document, first in zip(scores["document"], firsts, strict=True)
    ]
    assert scores["window_offset"].tolist() == expected
    assert len(set(expected)) > 3
