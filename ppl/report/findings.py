"""What was gathered during a run, arranged for the page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ppl.report.excerpts import Excerpt
from ppl.report.gathering import PASSAGE_BYTES, PASSAGES, PageCollector, Reason
from ppl.report.model_notes import LEFT_OUT, ModelNotes
from ppl.report.passages import Passage, Surprise, aligned, passage, surprise, total_gap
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

    def read(self, excerpt: Excerpt) -> Excerpt:
        """This model's rows of the excerpt, spelled."""
        return self.speller.spelled(replace(excerpt, rows=excerpt.rows.of_model(self.model)))

    def surprises(self) -> list[Surprise]:
        return [surprise(self.read(excerpt)) for excerpt in self.notes.surprises.best_first().values()]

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
        self.has_whole_text = all(notes.is_whole for notes in self._tracks)
        # Whether the telling passages are those of a sample, not of the whole corpus.
        self.is_sampled = len(tracks) > 1 and self._tracks[0].passages[Reason.SAMPLED].is_full

    def passages(self, whole: bool) -> dict[Reason, list[Passage]]:
        """With `whole`, every document. Without, the most telling passages, for each reason that has any."""
        if whole:
            return {Reason.WHOLE: self._whole_text()}
        if len(self._tracks) > 1:
            chosen = self._from_sample()
        else:
            kept = self._tracks[0].passages.items()
            chosen = {reason: [[excerpt] for excerpt in top.best_first().values()] for reason, top in kept}
        return {reason: list(map(self._short_passage, each)) for reason, each in chosen.items() if each}

    def ratios_without(self, ratio: float) -> dict[int, float]:
        """The ratio without the tokens that did most to move it from 1. It needs one tokenizer."""
        means = self._tracks[0].gaps.means_without_largest(ratio - 1, LEFT_OUT)
        return {count: exp(mean) for count, mean in means.items()}

    def _from_sample(self) -> dict[Reason, list[Sequence[Excerpt]]]:
        base, other = (notes.passages[Reason.SAMPLED].best_first() for notes in self._tracks)
        pairs = filter(None, (aligned(base[place], other[place]) for place in base if place in other))
        ascending = sorted(pairs, key=lambda pair: total_gap(*pair))
        return {
            Reason.BASE_BETTER: [pair for pair in ascending[::-1][:PASSAGES] if total_gap(*pair) > 0],
            Reason.OTHER_BETTER: [pair for pair in ascending[:PASSAGES] if total_gap(*pair) < 0],
        }

    def _whole_text(self) -> list[Passage]:
        by_track = [notes.whole_documents() for notes in self._tracks]
        shared = (index for index in by_track[0] if index in by_track[-1])
        return [passage([each.read(by_track[each.track][index]) for each in self.models]) for index in shared]

    def _short_passage(self, by_track: Sequence[Excerpt]) -> Passage:
        by_model = [each.read(by_track[each.track].take(slice(_MOST_TOKENS))) for each in self.models]
        return passage(by_model, with_margins=False)
