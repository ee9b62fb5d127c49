"""Take a corpus through the flow to its words."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.analysis.word_sums import WordSums
from ppl.api.flow import flow, started
from ppl.core.options import Options
from ppl.core.protocols import LM_EVAL, SLIDING, Rules
from ppl.errors import PplError, option
from ppl.scoring.track import Track
from ppl.tokens import WordScore

_EVERY_TOKEN = "Words need every token of a text scored"
_REFUSALS = {
    "ids": "Words are found in text, and these documents are token ids. Decode them, and give the text."
}


def word_scores(track: Track, options: Options, texts: Any, bow_correction: bool) -> Iterator[WordScore]:
    """Bad options are refused at once, and not at the first word."""
    track = replace(track, rules=_rules_of_every_token(track.rules))
    if bow_correction:
        track = replace(
            track, rules=replace(track.rules, reads_last_token=True), word_starts=_word_starts(track)
        )
    return _words(track, options, texts)


def _words(track: Track, options: Options, texts: Any) -> Iterator[WordScore]:
    collector, corpus = WordSums(track), track.corpus(texts, refusals=_REFUSALS)
    with started(corpus, [track], options.distributed, options.progress) as job:
        rounds = flow(job, [collector], by_document=True)
        try:
            while True:
                yield from collector.words(next(rounds).documents, job.team)
        except StopIteration as end:
            evaluation = end.value
    replace(evaluation, totals=[collector.without_added(evaluation.totals[0])]).warn()


def _rules_of_every_token(rules: Rules) -> Rules:
    if rules.protocol is LM_EVAL:
        return rules
    if rules.protocol is not SLIDING:
        raise PplError(
            f"{_EVERY_TOKEN}, which the {rules.protocol.name} protocol does not do. Use sliding or lm-eval."
        )
    # Windows that do not overlap cannot score their first token, unless each has the prefix.
    has_no_overlap = rules.stride == rules.window
    if rules.bos == "never" or (rules.bos == "document" and has_no_overlap):
        raise PplError(f"{_EVERY_TOKEN}, which {option('bos', rules.bos)} does not do here. Leave it out.")
    return replace(rules, bos="window" if has_no_overlap else rules.bos, scores_first_token=True)


def _word_starts(track: Track) -> np.ndarray:
    """For each column of the head, whether its token starts a word."""
    ids = track.tokenizer.encoder.word_starts
    if not len(ids):
        raise PplError(
            f"{option('bow_correction')} is for tokenizers that put the space at a word's start, "
            "and this one does not. Leave it out."
        )
    return np.isin(np.arange(track.models[0].path.width), ids)
