"""What was gathered during a run, arranged for the page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ppl.report.excerpts import Excerpt
from ppl.report.gathering import LEFT_OUT, PASSAGE_BYTES, PASSAGES, ModelNotes, PageCollector, Reason
from ppl.report.passages import Passage, Reading, Surprise, aligned, passage, total_gap
from ppl.report.spelling import Speller
from ppl.results import exp
from ppl.scoring.track import Track

# Tokens can have no bytes, so the size of a passage does not bound their count.
_MOST_TOKENS = PASSAGE_BYTES


@dataclass(frozen=True)
class ModelFindings:
    """The notes on model number `model` of track number `track`."""

    track: int
    model: int
    notes: ModelNotes
    speller: Speller

    def read(self, excerpt: Excerpt) -> Reading:
        return Reading(
            self.speller.as_text(replace(excerpt, rows=excerpt.rows.of_model(self.model))), self.speller
        )

    def surprises(self) -> list[Surprise]:
        return [self.read(excerpt).surprise() for excerpt in self.notes.surprises.best_first().values()]

    def perplexities_without(self) -> dict[int, float]:
        return {count: exp(mean) for count, mean in self.notes.losses.means_without_best(LEFT_OUT).items()}


class Findings:
    """The passages and figures of a page: of one model, of two on one track, or of two on a track each."""

    def __init__(self, tracks: Sequence[Track], collector: PageCollector) -> None:
        self._tracks = collector.tracks
        self.models = [
            ModelFindings(number, at, notes, Speller(track.any_encoder))
            for number, track in enumerate(tracks)
            for at, notes in enumerate(collector.tracks[number].models)
        ]

    @property
    def has_whole_text(self) -> bool:
        return all(notes.whole.is_kept for notes in self._tracks)

    @property
    def is_sampled(self) -> bool:
        """Whether the telling passages are those of a sample, not of the whole corpus."""
        sample = self._tracks[0].passages.get(Reason.SAMPLED)
        return sample is not None and sample.is_full

    def whole_text(self) -> list[Passage]:
        tracks = [notes.whole.excerpts() for notes in self._tracks]
        return [
            passage(self._read([excerpts[index] for excerpts in tracks]))
            for index in tracks[0]
            if index in tracks[-1]
        ]

    def telling_passages(self) -> dict[Reason, list[Passage]]:
        if len(self._tracks) == 2:
            return self._from_sample()
        return {
            reason: [self._passage(excerpt) for excerpt in top.best_first().values()]
            for reason, top in self._tracks[0].passages.items()
        }

    def ratios_without(self, ratio: float) -> dict[int, float]:
        """The ratio without the tokens that did most to move it from 1. It needs one tokenizer."""
        sign = 1 if ratio > 1 else -1 if ratio < 1 else 0
        largest = self._tracks[0].gaps.get(sign)
        means = {} if largest is None else largest.means_without_best(LEFT_OUT)
        return {count: exp(sign * mean) for count, mean in means.items()}

    def _from_sample(self) -> dict[Reason, list[Passage]]:
        base, other = (notes.passages[Reason.SAMPLED].best_first() for notes in self._tracks)
        pairs = filter(None, (aligned(base[place], other[place]) for place in base if place in other))
        ascending = sorted(pairs, key=lambda pair: total_gap(*pair))
        chosen = {
            Reason.BASE_BETTER: [pair for pair in ascending[::-1][:PASSAGES] if total_gap(*pair) > 0],
            Reason.OTHER_BETTER: [pair for pair in ascending[:PASSAGES] if total_gap(*pair) < 0],
        }
        return {reason: [self._passage(*pair) for pair in pairs] for reason, pairs in chosen.items()}

    def _passage(self, *excerpts: Excerpt) -> Passage:
        bounded = [replace(excerpt, rows=excerpt.rows.take(slice(_MOST_TOKENS))) for excerpt in excerpts]
        return passage(self._read(bounded), with_margins=False)

    def _read(self, excerpts: Sequence[Excerpt]) -> list[Reading]:
        """`excerpts` has one for each track."""
        return [model.read(excerpts[model.track]) for model in self.models]
