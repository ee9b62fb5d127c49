"""Where the text that the model read before each token begins."""

import pytest

import ppl
from tests import tiny
from tests.model.reference import recorded_tokens


@pytest.mark.parametrize("bos", ["never", "window"])
def test_the_window_offset_is_that_of_the_first_token_of_context(bos):
    texts, tokenizer = ["the cold river " * 5, "a penguin reads " * 4], tiny.tokenizer()
    run = ppl.Scorer(tiny.model(), tokenizer, window=8, stride=5, bos=bos).run
    _, scores = recorded_tokens(run, texts)
    offsets = tokenizer(texts, return_offsets_mapping=True).offset_mapping
    firsts = scores["position"] - scores["context"] + (bos == "window")
    expected = [
        offsets[document][first][0] for document, first in zip(scores["document"], firsts, strict=True)
    ]
    assert scores["window_offset"].tolist() == expected
    assert len(set(expected)) > 3
