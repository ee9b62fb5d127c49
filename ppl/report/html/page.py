"""Self-contained HTML pages: of a result, a comparison or a leaderboard."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from itertools import chain
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report import colours, notation
from ppl.report.characters import make_printable, shorten, shorten_from_left
from ppl.report.html import charts, excerpts
from ppl.report.html.excerpts import Cell, Excerpt, Passage, Speller, align_excerpts, make_passage, sum_gap
from ppl.report.html.notes import LEFT_OUT, PASSAGES, SAMPLED_PASSAGES, PageNotes, Reason
from ppl.report.outputs import Location, PageFile
from ppl.report.tables import (
    list_leaderboard_notes,
    list_leaderboard_warnings,
    tabulate_leaderboard,
    tabulate_ranked_groups,
)
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.results.values import exp
from ppl.scoring.run import Run
from ppl.version import __version__

MOST_BYTES = 5_000_000
# Tokens can have no bytes, so the size of a passage does not bound their count.
_MOST_TOKENS = excerpts.PASSAGE_BYTES
# Each is a filter in the templates, which escape every value but the charts and the script.
_NOTATIONS = ("number", "bits", "gap", "signed_gap", "percent", "probability", "rank")
_SIDES = ("base", "other")
_MOST_IN_MODEL_NAME = 120


class Page:
    """A page to write once its notes are complete. A page on two saved runs has no runs."""

    def __init__(self, path: Location, runs: Sequence[Run], out: Location | None = None) -> None:
        self._file = PageFile(path, out)
        self._runs = runs
        self.notes = PageNotes(runs)

    def write(self, outcome: Result | Comparison) -> None:
        findings = Findings(self._runs, self.notes) if self._runs else None
        html = _render(outcome, findings, whole=findings is not None and findings.has_whole_text)
        if len(html) >= MOST_BYTES:
            # A short text can still have a token for every byte.
            html = _render(outcome, findings, whole=False)
        self._file.save(html, outcome)


class Findings:
    """The passages and scores of a page: of one model, of two on one run, or of two on a run each."""

    def __init__(self, runs: Sequence[Run], notes: PageNotes) -> None:
        self._runs = notes.runs
        self._spellers = [Speller(run.any_tokenizer) for run in runs]
        # These two have an entry for each model.
        self.notes = [model for run in self._runs for model in run.models]
        self.surprises = [
            [excerpts.make_surprise(speller.spell(each)) for each in model.surprises.best_first().values()]
            for run, speller in zip(self._runs, self._spellers, strict=True)
            for model in run.models
        ]
        self.has_whole_text = all(notes.is_whole for notes in self._runs)
        # Whether the telling passages are those of a sample, not of the whole corpus.
        self.is_sampled = len(runs) > 1 and self._runs[0].passages[Reason.SAMPLED].is_full
        self.least_tokens = notes.documents.least_tokens
        self._ranked = notes.documents.list_highest_first()
        half = (len(self._ranked) + 1) // 2
        self.costliest_and_easiest = self._ranked[:half], self._ranked[half:][::-1]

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

    def make_openings(self, listed: Iterable[int]) -> dict[int, Passage]:
        """The beginnings of these ranked documents, by their indices."""
        kept, openings = {document.index: document.openings for document in self._ranked}, {}
        for index in listed:
            by_run: Sequence[Excerpt] | None = [excerpt for excerpt in kept.get(index, ()) if excerpt]
            if by_run and len(self._runs) > 1:
                by_run = align_excerpts(*by_run) if len(by_run) > 1 else None
            if by_run:
                openings[index] = self._make_short_passage(by_run)
        return openings

    def trim_ratio(self, ratio: float) -> dict[int, float]:
        """The ratio without the tokens that did most to move it from 1. It needs one tokenizer."""
        means = self._runs[0].gaps.means_without_largest(ratio - 1, LEFT_OUT)
        return {count: exp(mean) for count, mean in means.items()}

    def _pick_from_sample(self) -> dict[Reason, list[Sequence[Excerpt]]]:
        base, other = (notes.passages[Reason.SAMPLED].best_first() for notes in self._runs)
        pairs = filter(None, (align_excerpts(base[place], other[place]) for place in base if place in other))
        ascending = sorted(pairs, key=lambda pair: sum_gap(*pair))
        return {
            Reason.BASE_BETTER: [pair for pair in ascending[::-1][:PASSAGES] if sum_gap(*pair) > 0],
            Reason.OTHER_BETTER: [pair for pair in ascending[:PASSAGES] if sum_gap(*pair) < 0],
        }

    def _make_whole_text(self) -> list[Passage]:
        by_run = [notes.cut_whole_documents() for notes in self._runs]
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


def _render(outcome: Result | Comparison, findings: Findings | None, whole: bool) -> bytes:
    """The page of a result or a comparison. With `whole` it has all the text, and otherwise the telling passages."""
    comparison = outcome if isinstance(outcome, Comparison) else None
    results = [outcome] if isinstance(outcome, Result) else outcome.results
    values: dict[str, Any] = {
        "results": results,
        "names": [shorten_from_left(result.model or "model", _MOST_IN_MODEL_NAME) for result in results],
        "comparison": comparison,
        "per": "token" if comparison is None else comparison.per,
        "group_tables": tabulate_ranked_groups(outcome),
        "openings": {},
    }
    if findings is not None:
        values |= _colour_text(findings, whole) | {"notes": findings.notes}
        listed = chain(*findings.costliest_and_easiest) if comparison is None else comparison.top_documents
        values["openings"] = findings.make_openings(document.index for document in listed)
    template = load_templates().get_template("score.html" if comparison is None else "comparison.html")
    return template.render(values, findings=findings).encode()


def render_leaderboard(board: Sequence[LeaderboardRow], base: Result) -> bytes:
    template = _load_templates().get_template("leaderboard.html")
    return template.render(
        results=[base],
        comparison=None,
        count=len(board) - 1,
        plots=list(charts.draw_leaderboard(board)),
        tables=tabulate_leaderboard(board),
        notes=list(list_leaderboard_notes(board)),
        warnings=list_leaderboard_warnings(board),
    ).encode()


def _colour_text(findings: Findings, whole: bool) -> dict[str, Any]:
    by_reason = findings.make_passages(whole)
    cells = (cell for passages in by_reason.values() for passage in passages for cell in passage.cells)
    is_pair = len(findings.notes) == 2
    edges = colours.choose_gap_edges(cell.bits for cell in cells if cell.is_scored) if is_pair else None
    shade = colours.shade_surprise if edges is None else partial(colours.shade_gap, edges)
    return {"whole": whole, "passages_by_reason": by_reason, "gap_edges": edges, "shade": shade}


def _format_tip(cell: Cell) -> str:
    """A cell's tooltip: a heading, and a line of tab-separated fields for each token, which the script lays out."""
    is_pair = len(cell.tokens) == 2
    heading = f"{notation.format_bits(cell.nll)} bits"
    if is_pair:
        lead = f"{_SIDES[cell.nll < 0]} better by {notation.format_gap(abs(cell.nll))} bits"
        heading = lead if cell.nll else "no difference"
        if kls := [token.kl for token in cell.tokens[1] if token.kl is not None]:
            heading += f" · KL {notation.format_number(sum(kls), 3)} nats"
    if cell.short_context:
        context = notation.format_count(cell.short_context, "token")
        heading += f" · at a window's start, with {context} of context"
    lines = [heading]
    for side, tokens in zip(_SIDES, cell.tokens, strict=False):
        for token in tokens:
            loss = notation.format_bits(token.nll), notation.format_probability(token.nll)
            cells = token.name, *loss, notation.format_rank(token.rank), token.first_choice
            lines.append("\t".join((side, *cells) if is_pair else cells))
    return "\n".join(lines)


@cache
def load_templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = files(__package__).joinpath("templates", "tips.js").read_text("utf-8")
    environment.filters |= {name: getattr(notation, f"format_{name}") for name in _NOTATIONS} | {
        "counted": notation.format_count,
        "commas": "{:,}".format,
        "tip": _format_tip,
        "printable": make_printable,
        "as_token": lambda text: shorten(text, excerpts.MOST_IN_TOKEN),
        "as_context": lambda text: shorten_from_left(text, excerpts.BEFORE),
    }
    environment.globals |= {
        "charts": charts,
        "colours": colours,
        "notation": notation,
        "zip": zip,
        "number": notation.format_number,
        "ratio": notation.format_ratio,
        "between": notation.format_interval,
        "sides": _SIDES,
        "sample_kb": excerpts.PASSAGE_BYTES * SAMPLED_PASSAGES // 1024,
        "script": Markup(script),
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "version": __version__,
    }
    return environment


_load_templates = load_templates
