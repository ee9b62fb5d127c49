"""Fill in the page's templates. They escape every value but the charts and the script."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache, partial
from importlib.resources import files
from itertools import chain
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ppl.comparison import Comparison
from ppl.report import charts, colours, notation, wording
from ppl.report.characters import printable, shortened, shortened_from_left
from ppl.report.excerpts import PASSAGE_BYTES
from ppl.report.findings import Findings
from ppl.report.gathering import SAMPLED_PASSAGES
from ppl.report.groups import GroupTable, perplexities
from ppl.report.passages import BEFORE, MOST_IN_TOKEN, Cell
from ppl.results import Result
from ppl.version import __version__

_SIDES = ("base", "other")
_MOST_IN_MODEL_NAME = 120


def render(
    results: Sequence[Result], comparison: Comparison | None, findings: Findings | None, whole: bool
) -> bytes:
    """With `whole`, all the text; without, its most telling passages."""
    names = [shortened_from_left(result.model or "model", _MOST_IN_MODEL_NAME) for result in results]
    per = "token" if comparison is None else comparison.per
    values: dict[str, Any] = {
        "results": results,
        "names": names,
        "comparison": comparison,
        "per": per,
        "openings": {},
    }
    groups = (comparison or results[0]).groups or {}
    values["group_tables"] = [
        GroupTable.of(field, by_value) for field, by_value in groups.items() if by_value
    ]
    if findings is not None:
        values |= _coloured_text(findings, whole) | {"notes": findings.notes}
        listed = chain(*findings.costliest_and_easiest) if comparison is None else comparison.top_documents
        values["openings"] = findings.openings(document.index for document in listed)
    template = environment().get_template("score.html" if comparison is None else "comparison.html")
    return template.render(values, findings=findings).encode()


def _coloured_text(findings: Findings, whole: bool) -> dict[str, Any]:
    by_reason = findings.passages(whole)
    cells = (cell for passages in by_reason.values() for passage in passages for cell in passage.cells)
    is_pair = len(findings.notes) == 2
    edges = colours.gap_edges(cell.bits for cell in cells if cell.is_scored) if is_pair else None
    shade = colours.surprise_shade if edges is None else partial(colours.gap_shade, edges)
    return {"whole": whole, "passages_by_reason": by_reason, "gap_edges": edges, "shade": shade}


def _tip(cell: Cell) -> str:
    """A heading, and a line of tab-separated fields for each token. The page's script makes a table of it."""
    is_pair = len(cell.tokens) == 2
    heading = f"{notation.bits(cell.nll)} bits"
    if is_pair:
        lead = f"{_SIDES[cell.nll < 0]} better by {notation.gap(abs(cell.nll))} bits"
        heading = lead if cell.nll else "no difference"
        if kls := [token.kl for token in cell.tokens[1] if token.kl is not None]:
            heading += f" · KL {notation.figure(sum(kls), 3)} nats"
    if cell.short_context:
        heading += f" · at a window's start, with {notation.counted(cell.short_context, 'token')} of context"
    lines = [heading]
    for side, tokens in zip(_SIDES, cell.tokens, strict=False):
        for token in tokens:
            figures = notation.bits(token.nll), notation.probability(token.nll), notation.place(token.rank)
            lines.append("\t".join([*[side] * is_pair, token.name, *figures, token.first_choice]))
    return "\n".join(lines)


@cache
def environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = files(__package__).joinpath("templates", "tips.js").read_text("utf-8")
    notations = ("figure", "bits", "gap", "signed_gap", "percent", "probability", "place", "counted")
    environment.filters |= {name: getattr(notation, name) for name in notations} | {
        "commas": "{:,}".format,
        "tip": _tip,
        "printable": printable,
        "as_name": lambda text: shortened(text, wording.MOST_IN_NAME),
        "as_token": lambda text: shortened(text, MOST_IN_TOKEN),
        "as_context": lambda text: shortened_from_left(text, BEFORE),
    }
    environment.globals |= {
        "charts": charts,
        "colours": colours,
        "wording": wording,
        "zip": zip,
        "perplexities": perplexities,
        "figure": notation.figure,
        "ratio": notation.ratio,
        "between": notation.interval,
        "sides": _SIDES,
        "sample_kb": PASSAGE_BYTES * SAMPLED_PASSAGES // 1024,
        "script": Markup(script),
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "version": __version__,
    }
    return environment
