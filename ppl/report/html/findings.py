"""The passages, tokens and documents that a page shows, picked from its notes and spelled out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ppl.report.html.documents import RankedDocument
from ppl.report.html.excerpts import (
    PASSAGE_BYTES,
    Excerpt,
    Passage,
    Speller,
    Surprise,
    align_excerpts,
    make_passage,
    make_surprise,
    sum_gap,
)
from ppl.report.html.kinds import list_kinds
from ppl.report.html.notes import PASSAGES, SURPRISES, ModelNotes, PageNotes, Reason
from ppl.scoring.run import Run

# Tokens can have no bytes, so the size of a passage does not bound their count.
_MOST_TOKENS = PASSAGE_BYTES
_SURPRISES_AT_STARTS = 3


class Findings:
    """The passages and scores of a page: of one model, of two on one run, or of two on a run each."""

    def __init__(self, runs: Sequence[Run], notes: PageNotes) -> None:
        self._kept, self._runs = notes, notes.runs
        self._spellers = [Speller(run.any_tokenizer) for run in runs]
        # These two have an entry for each model.
        self.notes = [model for run in self._runs for model in run.models]
        self.surprises = [
            _pick_surprises(model, speller)
            for run, speller in zip(self._runs, self._spellers, strict=True)
            for model in run.models
        ]
        self.has_whole_text = all(text.fits for text in notes.whole_texts)
        # Whether the telling passages are those of a sample, not of the whole corpus.
        self.is_sampled = len(runs) > 1 and self._runs[0].passages[Reason.SAMPLED].is_full
        self.documents = notes.documents
        self.kinds = list_kinds(notes.kinds) if notes.kinds else []

    def make_passages(self, whole: bool) -> dict[Reason, list[Passage]]:
        """The passages to show, by reason: every document if `whole`, and otherwise the most telling passages."""
        if whole:
            return {Reason.WHOLE: self._make_whole_text()}
        if len(self._runs) > 1:
            chosen = self._pick_from_sample()
        else:
            kept = self._runs[0].passages.items()
            chosen = {reason: [[excerpt] for excerpt in top.best_first().values()] for reason, top in kept}
        return {reason: list(map(self._make_short_passage, each)) for reason, each in chosen.items() if each}

    def make_openings(self, listed: Iterable[RankedDocument]) -> dict[int, Passage]:
        """The beginnings of these documents, by their indices."""
        held, openings = [each.split_by_document() for each in self._kept.openings], {}
        for document in listed:
            if all(document.index in rows for rows in held):
                by_run = [document.opening.with_tokens(rows[document.index]) for rows in held]
                if aligned := align_excerpts(*by_run) if len(by_run) > 1 else by_run:
                    openings[document.index] = self._make_short_passage(aligned)
        return openings

    def _pick_from_sample(self) -> dict[Reason, list[Sequence[Excerpt]]]:
        base, other = (notes.passages[Reason.SAMPLED].best_first() for notes in self._runs)
        pairs = filter(None, (align_excerpts(base[place], other[place]) for place in base if place in other))
        ascending = sorted(pairs, key=lambda pair: sum_gap(*pair))
        return {
            Reason.BASE_BETTER: [pair for pair in ascending[::-1][:PASSAGES] if sum_gap(*pair) > 0],
            Reason.OTHER_BETTER: [pair for pair in ascending[:PASSAGES] if sum_gap(*pair) < 0],
        }

    def _make_whole_text(self) -> list[Passage]:
        by_run = [text.cut() for text in self._kept.whole_texts]
        shared = (index for index in by_run[0] if index in by_run[-1])
        return [make_passage(self._spell_by_model([each[index] for each in by_run])) for index in shared]

    def _make_short_passage(self, by_run: Sequence[Excerpt]) -> Passage:
        bounded = [excerpt.take(slice(_MOST_TOKENS)) for excerpt in by_run]
        return make_passage(self._spell_by_model(bounded), with_margins=False)

    def _spell_by_model(self, by_run: Sequence[Excerpt]) -> list[Excerpt]:
        """A spelled excerpt for each model, from an excerpt for each run."""
        return [
            speller.spell(replace(excerpt, rows=excerpt.rows.of_model(at)))
            for excerpt, run, speller in zip(by_run, self._runs, self._spellers, strict=True)
            for at in range(len(run.models))
        ]


def _pick_surprises(model: ModelNotes, speller: Speller) -> tuple[list[Surprise], list[Surprise]]:
    """The costliest tokens that had context, and a few that had little: more where the others are few."""
    inside, at_starts = (
        [make_surprise(speller.spell(each)) for each in top.best_first().values()]
        for top in (model.surprises, model.surprises_at_starts)
    )
    return inside, at_starts[: max(_SURPRISES_AT_STARTS, SURPRISES - len(inside))]
