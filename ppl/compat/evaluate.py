"""The perplexity metric of Hugging Face's `evaluate`, with its arguments and keys."""

from collections.abc import Iterable
from numbers import Integral
from statistics import fmean
from typing import Any

from ppl.compat.requests import Request, Requests
from ppl.core.intervals import exp
from ppl.core.options import Options
from ppl.core.windows import Window
from ppl.errors import PplError
from ppl.inputs.documents import utf8
from ppl.model.causal import CausalModel
from ppl.tokenizing.encoder import Encoder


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
    _check_count("batch_size", batch_size, least=1)
    if max_length:
        _check_count("max_length", max_length, least=2)
    device = "cuda" if device == "gpu" else device
    loading = {"device": device, "dtype": dtype, "revision": revision, "trust_remote_code": trust_remote_code}
    model = CausalModel(model_id, tokenizer, Options.parse(loading))

    rows = _token_ids(texts, model.encoder, add_start_token, max_length)
    requests = Requests(Request(ids, [Window(0, 1, len(ids), prefixed=False)]) for ids in rows)
    nlls = [0.0] * len(rows)
    for answer in requests.answers(model, batch_size * requests.longest_input):
        nlls[answer.index] = -answer.logprob
    counts = [len(ids) - 1 for ids in rows]
    perplexities = [exp(nll / count) for nll, count in zip(nlls, counts, strict=True)]
    return {
        "perplexities": perplexities,
        "mean_perplexity": fmean(perplexities),
        "corpus_perplexity": exp(sum(nlls) / sum(counts)),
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


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise PplError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _token_ids(
    texts: list[bytes], encoder: Encoder, add_start_token: bool, max_length: int | None
) -> list[list[int]]:
    if add_start_token and max_length and encoder.bos is None:
        raise PplError("The tokenizer has no BOS token to start a text with. Pass add_start_token=False.")
    # Without max_length, evaluate lets a tokenizer that has no BOS go on without one.
    start = [encoder.bos] if add_start_token and encoder.bos is not None else []
    kept = slice(None)
    if max_length:
        room = max_length - len(start)
        kept = slice(-room, None) if encoder.tokenizer.truncation_side == "left" else slice(room)
    rows = [start + encoded.ids[kept].tolist() for encoded in encoder.encode(texts, parse_special=True)]
    for index, ids in enumerate(rows):
        if len(ids) < 2:
            needed = "one token" if start else "two tokens, since no start token comes before it"
            raise PplError(f"Prediction {index} is too short: it needs at least {needed}. Remove it.")
    return rows
