"""Compare two models in one pass over the text."""

from dataclasses import replace
from typing import Any, cast

from ppl.api.pairs import Side, load_pair
from ppl.api.running import Location, Outputs, run
from ppl.comparison import Comparison
from ppl.core.options import Options
from ppl.core.protocols import LM_EVAL, PROTOCOLS, SLIDING
from ppl.errors import PplError, option
from ppl.scoring.track import LoadedModel, Track
from ppl.tokenizing.encoder import Encoder

_EVERY_BYTE = "The models' tokenizers differ, so both must score every byte of the text"


def compare(
    base: Any,
    other: Any,
    texts: Any,
    *,
    tokenizer: Any = None,
    other_tokenizer: Any = None,
    other_dtype: Any = None,
    other_revision: str | None = None,
    out: Location | None = None,
    save_tokens: bool = False,
    html: Location | None = None,
    by_position: bool = False,
    **options: Any,
) -> Comparison:
    """Score `texts` with both models. `revision` is the base's alone; `dtype` is the other's too by default."""
    settings = Options.parse(options)
    others = Options.parse(
        options | {"dtype": other_dtype or options.get("dtype"), "revision": other_revision}
    )
    outputs = Outputs(out, save_tokens, html, by_position)
    pair = load_pair(Side(base, tokenizer, settings), Side(other, other_tokenizer, others))
    encoders = [encoder for each in pair if (encoder := each.tokenizer.encoder_if_any)]
    refusals = {}
    if len(encoders) < 2 or _read_alike(encoders[0], encoders[1], settings):
        tracks = [Track.of(pair, settings)]
        templates = {str(encoder.tokenizer.chat_template) for encoder in encoders}
        if len(templates) > 1 and settings.chat_template is None:
            refusals["chat"] = (
                "The models' chat templates differ, so they would not score the same text. "
                f"Choose one template for both with {option('chat_template')} or {option('tokenizer')}."
            )
    else:
        tracks = [_track_of_every_byte(each, settings) for each in pair]
        refusals["chat"] = (
            f"{_EVERY_BYTE}, but each writes a chat in its own way. Use prompts and completions."
        )
        refusals["ids"] = f"{_EVERY_BYTE}, and token ids mean different things to them. Give text."
    corpus = tracks[0].corpus(texts, refusals=refusals)
    return cast(Comparison, run(corpus, tracks, settings, outputs))


def _read_alike(first: Encoder, second: Encoder, options: Options) -> bool:
    """Whether the two would make the same tokens and windows of a text."""
    uses_prefix = first.adds_bos or options.bos != "auto" or options.protocol == LM_EVAL.name
    same_start = first.adds_bos == second.adds_bos or options.bos != "auto"
    same_start &= first.added[0][1:] == second.added[0][1:]
    if PROTOCOLS[options.protocol].calls_tokenizer:
        same_start = first.added == second.added
    same_prefix = first.prefix == second.prefix or not uses_prefix
    return first.digest == second.digest and (options.bos == "never" or (same_start and same_prefix))


def _track_of_every_byte(loaded: LoadedModel, options: Options) -> Track:
    """With its own tokens and windows, and a prefix token, so that the first token is scored too."""
    if PROTOCOLS[options.protocol] not in (SLIDING, LM_EVAL):
        raise PplError(
            f"{_EVERY_BYTE}, which the {options.protocol} protocol does not. Use sliding or lm-eval."
        )
    track = Track.of([loaded], options)
    rules = track.rules
    if rules.protocol is not SLIDING:
        return track
    skips_tokens = rules.stride == rules.window
    if rules.bos == "never" or (rules.bos == "document" and skips_tokens):
        raise PplError(
            f"{_EVERY_BYTE}, which {option('bos', rules.bos)} with this stride does not. Leave it out."
        )
    if rules.bos != "auto":
        return track
    bos = "window" if track.tokenizer.encoder.adds_bos or skips_tokens else "document"
    return replace(track, rules=replace(rules, bos=bos))
