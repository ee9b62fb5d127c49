"""What the watchers of a finished run have found, arranged for the page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ppl.core.intervals import exp
from ppl.report.excerpts import Excerpt
from ppl.report.passages import Passage, Reading, Surprise, aligned, passage, total_gap
from ppl.report.spelling import Speller
from ppl.report.watcher import PASSAGE_BYTES, PASSAGES, PageWatcher, Summary, Telling
from ppl.scoring.track import Track

# Tokens can have no bytes, so the size of a passage does not bound their count.
_MOST_TOKENS = PASSAGE_BYTES


@dataclass(frozen=True)
class ModelFindings:
    summary: Summary
    speller: Speller

    def read(self, excerpt: Excerpt) -> Reading:
        return Reading.of(excerpt, self.summary.prefix, self.speller)

    def surprises(self) -> list[Surprise]:
        return [self.read(excerpt).surprise() for excerpt in self.summary.surprises.best_first().values()]

    def perplexities_without(self) -> dict[int, float]:
        return {count: exp(mean) for count, mean in self.summary.losses.means_without().items()}


class Findings:
    """Of one model, of a pair on one track, or of two models on a track each."""

    def __init__(self, tracks: Sequence[Track]) -> None:
        # Merging the processes' totals may have replaced the watchers that the page put there.
        self._watchers = [
            watcher
            for track in tracks
            for watcher in track.totals.watchers
            if isinstance(watcher, PageWatcher)
        ]
        # A pair shares its tokenizer, which may belong to either model.
        encoders = [
            next(filter(None, (model.encoder_if_any() for model in track.loop.models)), None)
            for track in tracks
        ]
        self.models = [
            ModelFindings(summary, Speller(encoder))
            for watcher, encoder in zip(self._watchers, encoders, strict=True)
            for summary in watcher.summaries
        ]

    @property
    def has_whole_text(self) -> bool:
        return all(watcher.whole.is_kept for watcher in self._watchers)

    @property
    def is_sampled(self) -> bool:
        """Whether the telling passages are those of a sample, not of the whole corpus."""
        sample = self._watchers[0].passages.get(Telling.SAMPLED)
        return sample is not None and sample.is_full

    def whole_text(self) -> list[Passage]:
        tracks = [watcher.whole.excerpts() for watcher in self._watchers]
        return [
            passage(self._read([excerpts[index] for excerpts in tracks]))
            for index in tracks[0]
            if index in tracks[-1]
        ]

    def telling_passages(self) -> dict[Telling, list[Passage]]:
        if len(self._watchers) == 2:
            return self._from_sample()
        return {
            why: [self._passage(excerpt) for excerpt in shortlist.best_first().values()]
            for why, shortlist in self._watchers[0].passages.items()
        }

    def ratios_without(self, ratio: float) -> dict[int, float]:
        """The ratio without the tokens that did most to move it from 1. It needs one tokenizer."""
        sign = 1 if ratio > 1 else -1 if ratio < 1 else 0
        heaviest = self._watchers[0].gaps.get(sign)
        means = {} if heaviest is None else heaviest.means_without()
        return {count: exp(sign * mean) for count, mean in means.items()}

    def _from_sample(self) -> dict[Telling, list[Passage]]:
        base, other = (watcher.passages[Telling.SAMPLED].best_first() for watcher in self._watchers)
        pairs = filter(None, (aligned(base[place], other[place]) for place in base if place in other))
        ascending = sorted(pairs, key=lambda pair: total_gap(*pair))
        chosen = {
            Telling.BASE_BETTER: [pair for pair in ascending[::-1][:PASSAGES] if total_gap(*pair) > 0],
            Telling.OTHER_BETTER: [pair for pair in ascending[:PASSAGES] if total_gap(*pair) < 0],
        }
        return {why: [self._passage(*pair) for pair in pairs] for why, pairs in chosen.items()}

    def _passage(self, *excerpts: Excerpt) -> Passage:
        bounded = [replace(excerpt, rows=excerpt.rows.take(slice(_MOST_TOKENS))) for excerpt in excerpts]
        return passage(self._read(bounded), with_margins=False)

    def _read(self, excerpts: Sequence[Excerpt]) -> list[Reading]:
        """`excerpts` has one for each track."""
        return [model.read(excerpts[min(at, len(excerpts) - 1)]) for at, model in enumerate(self.models)]
