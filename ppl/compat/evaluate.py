"""The perplexity metric of Hugging Face's `evaluate`, with its arguments and keys."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from ppl.api.loading import load
from ppl.compat.requests import Request, answer_requests, check_context
from ppl.core.options import Options, whole_number
from ppl.core.protocols import SLIDING, Rules
from ppl.errors import PplError
from ppl.inputs.documents import utf8
from ppl.results.documents import CompletionScore
from ppl.results.values import exp
from ppl.scoring.batching import BatchBudget
from ppl.scoring.run import Run
from ppl.tokenizing.tokenizer import TextTokenizer


def compute(
    predictions: Iterable[str],
    model_id: Any,
    batch_size: int = 16,
    add_start_token: bool = True,
    device: str | None = None,
    max_length: int | None = None,
    *,
    tokenizer: Any = None,
    dtype: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Score each text in one window. `max_length` truncates it, and counts the start token.

    Returns `perplexities`, their arithmetic mean as `mean_perplexity`, and `corpus_perplexity`, which weighs
    every token alike. `model_id` is a hub name, a folder or a live model.
    """
    texts = _texts(predictions)
    whole_number("batch_size", batch_size, least=1)
    if max_length:
        whole_number("max_length", max_length, least=2)
    device = "cuda" if device == "gpu" else device
    loading = {"device": device, "dtype": dtype, "revision": revision, "trust_remote_code": trust_remote_code}
    loaded = load(model_id, tokenizer, Options.parse(loading), as_loaded=True)

    # evaluate reads with the tokenizer that transformers builds.
    saved = loaded.tokenizer.for_text
    rows = _token_ids(texts, saved.rebuilt or saved, add_start_token, max_length)
    window = max(map(len, rows))
    rules = Rules(SLIDING, window, window, "never")
    run = Run([loaded], rules, BatchBudget(batch_size * (window - 1)))
    check_context(run, window - 1)
    answers: dict[int, CompletionScore] = {}
    answer_requests([Request(ids, context=1) for ids in rows], run, answers.__setitem__)
    scores = [answers[index] for index in range(len(rows))]
    perplexities = [exp(-score.logprob / score.tokens) for score in scores]
    logprob, tokens = sum(score.logprob for score in scores), sum(score.tokens for score in scores)
    return {
        "perplexities": perplexities,
        "mean_perplexity": fmean(perplexities),
        "corpus_perplexity": exp(-logprob / tokens),
    }


def _texts(predictions: Any) -> list[bytes]:
    if isinstance(predictions, str | bytes | dict) or not isinstance(predictions, Iterable):
        raise PplError(f"predictions must be a list of strings, not {type(predictions).__name__}.")
    texts = []
    for index, text in enumerate(predictions):
        try:
            texts.append(utf8(text))
        except PplError as error:
            raise PplError(f"Prediction {index}: {error}") from None
    if not texts:
        raise PplError("There is nothing to score: predictions is empty.")
    return texts


def _token_ids(
    texts: list[bytes], tokenizer: TextTokenizer, add_start_token: bool, max_length: int | None
) -> list[list[int]]:
    bos = tokenizer.hf.bos_token_id
    if add_start_token and max_length and bos is None:
        raise PplError("The tokenizer has no BOS token to start a text with. Pass add_start_token=False.")
    # Without max_length, evaluate lets a tokenizer that has no BOS go on without one.
    start = [bos] if add_start_token and bos is not None else []
    kept = slice(None)
    if max_length:
        room = max_length - len(start)
        kept = slice(-room, None) if tokenizer.hf.truncation_side == "left" else slice(room)
    rows = [start + encoded.ids[kept].tolist() for encoded in tokenizer.encode(texts, parse_special=True)]
    for index, ids in enumerate(rows):
        if len(ids) < 2:
            needed = "one token" if start else "two tokens, since no start token comes before it"
            raise PplError(f"Prediction {index} is too short: it needs at least {needed}. Remove it.")
    return rows
