"""What was gathered during a run, arranged for the page."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ppl.report.excerpts import PASSAGE_BYTES, Excerpt, Speller
from ppl.report.gathering import PASSAGES, PageNotes, Reason
from ppl.report.model_notes import LEFT_OUT
from ppl.report.passages import Passage, aligned, passage, surprise, total_gap
from ppl.results import exp
from ppl.scoring.run import Run

# Tokens can have no bytes, so the size of a passage does not bound their count.
_MOST_TOKENS = PASSAGE_BYTES


class Findings:
    """The passages and figures of a page: of one model, of two on one run, or of two on a run each."""

    def __init__(self, runs: Sequence[Run], notes: PageNotes) -> None:
        self._runs = notes.runs
        self._spellers = [Speller(run.any_tokenizer) for run in runs]
        # These two have an entry for each model.
        self.notes = [model for run in self._runs for model in run.models]
        self.surprises = [
            [surprise(speller.spelled(excerpt)) for excerpt in model.surprises.best_first().values()]
            for run, speller in zip(self._runs, self._spellers, strict=True)
            for model in run.models
        ]
        self.has_whole_text = all(notes.is_whole for notes in self._runs)
        # Whether the telling passages are those of a sample, not of the whole corpus.
        self.is_sampled = len(runs) > 1 and self._runs[0].passages[Reason.SAMPLED].is_full
        self.least_tokens = notes.documents.least_tokens
        self._ranked = notes.documents.highest_first()
        half = (len(self._ranked) + 1) // 2
        self.costliest_and_easiest = self._ranked[:half], self._ranked[half:][::-1]

    def passages(self, whole: bool) -> dict[Reason, list[Passage]]:
        """With `whole`, every document. Without, the most telling passages, for each reason that has any."""
        if whole:
            return {Reason.WHOLE: self._whole_text()}
        if len(self._runs) > 1:
            chosen = self._from_sample()
        else:
            kept = self._runs[0].passages.items()
            chosen = {reason: [[excerpt] for excerpt in top.best_first().values()] for reason, top in kept}
        return {reason: list(map(self._short_passage, each)) for reason, each in chosen.items() if each}

    def openings(self, listed: Iterable[int]) -> dict[int, Passage]:
        """How these ranked documents begin, by their indices."""
        kept, openings = {document.index: document.openings for document in self._ranked}, {}
        for index in listed:
            by_run: Sequence[Excerpt] | None = [excerpt for excerpt in kept.get(index, ()) if excerpt]
            if by_run and len(self._runs) > 1:
                by_run = aligned(*by_run) if len(by_run) > 1 else None
            if by_run:
                openings[index] = self._short_passage(by_run)
        return openings

    def ratios_without(self, ratio: float) -> dict[int, float]:
        """The ratio without the tokens that did most to move it from 1. It needs one tokenizer."""
        means = self._runs[0].gaps.means_without_largest(ratio - 1, LEFT_OUT)
        return {count: exp(mean) for count, mean in means.items()}

    def _from_sample(self) -> dict[Reason, list[Sequence[Excerpt]]]:
        base, other = (notes.passages[Reason.SAMPLED].best_first() for notes in self._runs)
        pairs = filter(None, (aligned(base[place], other[place]) for place in base if place in other))
        ascending = sorted(pairs, key=lambda pair: total_gap(*pair))
        return {
            Reason.BASE_BETTER: [pair for pair in ascending[::-1][:PASSAGES] if total_gap(*pair) > 0],
            Reason.OTHER_BETTER: [pair for pair in ascending[:PASSAGES] if total_gap(*pair) < 0],
        }

    def _whole_text(self) -> list[Passage]:
        by_run = [notes.whole_documents() for notes in self._runs]
        shared = (index for index in by_run[0] if index in by_run[-1])
        return [passage(self._by_model([documents[index] for documents in by_run])) for index in shared]

    def _short_passage(self, by_run: Sequence[Excerpt]) -> Passage:
        bounded = [excerpt.take(slice(_MOST_TOKENS)) for excerpt in by_run]
        return passage(self._by_model(bounded), with_margins=False)

    def _by_model(self, by_run: Sequence[Excerpt]) -> list[Excerpt]:
        """From an excerpt for each run to a spelled one for each model."""
        return [
            speller.spelled(replace(excerpt, rows=excerpt.rows.of_model(at)))
            for excerpt, run, speller in zip(by_run, self._runs, self._spellers, strict=True)
            for at in range(len(run.models))
        ]
