"""Score a corpus word by word."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import iadd
from typing import Any

from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.analysis.sums import Sums
from ppl.analysis.word_sums import COLUMNS, WordSums
from ppl.core.options import Options
from ppl.core.protocols import SLIDING
from ppl.errors import PplError, is_on_command_line, option, warn
from ppl.inputs.rows import Source
from ppl.inputs.word_rows import refuse_single_words
from ppl.pipeline import evaluate_in_order, start_jobs
from ppl.results.tokens import WordScore
from ppl.scoring.run import Run

_REFUSALS = {
    "ids": "Words are found in text, and these documents are token ids. Decode them, and give the text."
}


def word_scores(run: Run, options: Options, texts: Any, bow_correction: bool) -> Iterator[WordScore]:
    """Each word's score, lazily. Bad options are refused at once, and not at the first word."""
    rules = run.rules
    prefix = run.tokenizer.for_text.prefix
    lacks_prefix = prefix is None or prefix >= run.engines[0].info.input_vocabulary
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
    if bow_correction and not len(run.tokenizer.for_text.word_starts):
        raise PplError(
            f"{option('bow_correction')} is for tokenizers that put the space at a word's start, "
            "and this one does not. Leave it out."
        )
    texts = refuse_single_words(texts) if isinstance(texts, Source) else texts
    return _words(replace(run, rules=replace(rules, reads_last_token=bow_correction)), options, texts)


def _words(run: Run, options: Options, texts: Any) -> Iterator[WordScore]:
    sums, corpus = WordSums(run), run.corpus(texts, refusals=_REFUSALS)
    columns = [*COLUMNS, "word_start_mass"] if run.rules.reads_last_token else COLUMNS

    def list_words(table: DocumentTable) -> Iterator[tuple[int, WordScore]]:
        scored = {at: tokens for at, _, tokens in table.with_tokens()}
        for at, document in enumerate(table.documents):
            if document.word_rows or at in scored:
                words = (
                    sums.rows(document, scored.get(at))
                    if document.word_rows
                    else sums.words(document, scored[at])
                )
                yield from ((document.index, word) for word in words)

    with start_jobs(corpus, [run], options.distributed, options.progress) as (job,):
        # Only the command's first process writes, so the others need no words.
        for index, word in evaluate_in_order(
            job, DocumentBuffer(1, columns=columns), list_words, is_on_command_line()
        ):
            yield word if word.document == index else replace(word, document=index)
        counts, added = zip(*job.processes.gather((sums.inseparable, sums.added)), strict=True)
    if inseparable := sum(counts):
        warn(
            f"Rows that share a token with a neighbour, and so have no surprisal of their own: {inseparable:,}."
        )
    job.totals.warn(not_of_text=reduce(iadd, added, Sums()))
