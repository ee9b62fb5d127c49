"""Take a corpus through the flow to its words."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.analysis.word_sums import WordSums
from ppl.api.flow import flow, started
from ppl.core.options import Options
from ppl.core.protocols import SLIDING
from ppl.errors import PplError, option, warn
from ppl.scoring.run import Run
from ppl.tokens import WordScore

_REFUSALS = {
    "ids": "Words are found in text, and these documents are token ids. Decode them, and give the text."
}


def word_scores(run: Run, options: Options, texts: Any, bow_correction: bool) -> Iterator[WordScore]:
    """Bad options are refused at once, and not at the first word."""
    rules = run.rules
    prefix = run.tokenizer.loaded.prefix
    lacks_prefix = prefix is None or prefix >= run.models[0].input_vocabulary
    if lacks_prefix and rules.protocol is SLIDING and rules.bos in ("auto", "never"):
        if not rules.overlaps:
            raise PplError(
                "This model has no prefix token, so windows that do not overlap would leave words unscored. "
                f"Use a {option('stride')} below the window."
            )
        warn(
            "This model has no prefix token, so the first word of each text has no probability, and is left out."
        )
        rules = replace(rules, bos="never")
    else:
        rules.check_scores_all("Words need every token of a text scored")
    if rules.protocol is SLIDING and rules.bos != "never":
        rules = replace(rules, bos=rules.bos if rules.overlaps else "window", scores_first_token=True)
    if bow_correction:
        rules, run = replace(rules, reads_last_token=True), replace(run, word_starts=_word_starts(run))
    return _words(replace(run, rules=rules), options, texts)


def _words(run: Run, options: Options, texts: Any) -> Iterator[WordScore]:
    collector, corpus = WordSums(run), run.corpus(texts, refusals=_REFUSALS)
    with started(corpus, [run], options.distributed, options.progress) as job:
        rounds = flow(job, [collector], by_document=True)
        try:
            while True:
                yield from collector.words(next(rounds).documents, job.processes)
        except StopIteration as end:
            evaluation = end.value
    replace(evaluation, totals=[collector.without_added(evaluation.totals[0])]).warn()


def _word_starts(run: Run) -> np.ndarray:
    """For each column of the head, whether its token starts a word."""
    ids = run.tokenizer.loaded.word_starts
    if not len(ids):
        raise PplError(
            f"{option('bow_correction')} is for tokenizers that put the space at a word's start, "
            "and this one does not. Leave it out."
        )
    return np.isin(np.arange(run.models[0].path.width), ids)
