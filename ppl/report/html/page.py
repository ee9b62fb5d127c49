"""Self-contained HTML pages: of a result or a comparison."""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from itertools import chain
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ppl.report import colours, notation
from ppl.report.characters import make_printable, shorten, shorten_from_left
from ppl.report.html import charts, excerpts, kl_charts, sentences
from ppl.report.html.excerpts import Cell
from ppl.report.html.findings import Findings
from ppl.report.html.notes import SAMPLED_PASSAGES, PageNotes
from ppl.report.outputs import Location, PageFile
from ppl.report.tables import (
    tabulate_ranked_groups,
)
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.scoring.run import Run
from ppl.table import Table
from ppl.version import __version__

MOST_BYTES = 5_000_000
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


def _render(outcome: Result | Comparison, findings: Findings | None, whole: bool) -> bytes:
    """The page of a result or a comparison. With `whole` it has all the text, and otherwise the telling passages."""
    is_saved = findings is None
    if is_saved and isinstance(outcome, Comparison):
        outcome = _pair_saved_groups(outcome)
    comparison = outcome if isinstance(outcome, Comparison) else None
    results = [outcome] if isinstance(outcome, Result) else outcome.results
    unknown = ["Mean KL"] if comparison and comparison.kl is None else []
    if is_saved:
        unknown += ["95% interval", "Winner"]
    values: dict[str, Any] = {
        "results": results,
        "names": [shorten_from_left(result.model or "model", _MOST_IN_MODEL_NAME) for result in results],
        "comparison": comparison,
        "per": "token" if comparison is None else comparison.per,
        "group_tables": [_drop_columns(table, unknown) for table in tabulate_ranked_groups(outcome)],
        "groupings": {field: groups for field, groups in (outcome.groups or {}).items() if len(groups) > 1},
        "documents": [comparison.top_documents] if comparison else [],
        "openings": {},
    }
    if findings is not None:
        values |= _colour_text(findings, whole) | {"notes": findings.notes}
        # Not the outcome's own list, which may come from a run folder whose processes gave out other indices.
        ranked = findings.documents
        lists = [ranked.list_by_gap(results[1].nll - results[0].nll)] if comparison else ranked.list_by_loss()
        values |= {"documents": lists, "openings": findings.make_openings(chain(*lists))}
    # Numbered by the page, since an index may depend on the count of processes.
    values["anchors"] = {index: f"document-{at}" for at, index in enumerate(values["openings"], 1)}
    template = load_templates().get_template("score.html" if comparison is None else "comparison.html")
    return template.render(values, findings=findings).encode()


def _pair_saved_groups(pair: Comparison) -> Comparison:
    """The comparison, with each field by which both saved runs are grouped alike. Their groups have no intervals."""

    def measure(groups: Mapping[str, Result]) -> dict[str, tuple[int, int]]:
        return {name: (group.documents, group.bytes or group.tokens) for name, group in groups.items()}

    base, other = pair.base.groups or {}, pair.other.groups or {}
    groups = {
        field: {name: Comparison(group, other[field][name], None, pair.per) for name, group in own.items()}
        for field, own in base.items()
        if measure(own) == measure(other.get(field, {}))
    }
    return replace(pair, groups=groups)


def _drop_columns(table: Table, labels: Sequence[str]) -> Table:
    def keep(row: Sequence[str]) -> list[str]:
        return [cell for at, cell in enumerate(row) if at < table.names or table.header[at] not in labels]

    return replace(table, header=keep(table.header), rows=list(map(keep, table.rows)))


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
    elif any(token.position <= excerpts.LAST_AT_START for token in cell.tokens[0]):
        heading += " · at the document's start"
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
        "total_bits": lambda nats: notation.format_number(nats / notation.LN2),
        "commas": "{:,}".format,
        "tip": _format_tip,
        "printable": make_printable,
        "as_token": lambda text: shorten(text, excerpts.MOST_IN_TOKEN),
        "as_context": lambda text: shorten_from_left(text, excerpts.BEFORE),
    }
    environment.tests["finite"] = math.isfinite
    environment.globals |= {
        "charts": charts,
        "kl_charts": kl_charts,
        "colours": colours,
        "notation": notation,
        "sentences": sentences,
        "least_tokens": excerpts.LEAST_TOKENS,
        "last_at_start": excerpts.LAST_AT_START,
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
