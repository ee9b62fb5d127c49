"""Fill in the page's templates. They escape all that is not marked as markup, which only the charts are."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ppl.comparison import Comparison
from ppl.report import charts, colours, notation
from ppl.report.characters import shortened, shortened_from_left
from ppl.report.colours import GapScale, Shade
from ppl.report.excerpts import MOST_IN_ID
from ppl.report.findings import Findings
from ppl.report.gathering import PASSAGE_BYTES, SAMPLED_PASSAGES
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
    values = {"results": results, "names": names, "comparison": comparison, "findings": findings}
    if findings is not None:
        values |= _text(findings, whole) | _charts(
            findings, "token" if comparison is None else comparison.per
        )
    template = _environment().get_template("score.html" if comparison is None else "comparison.html")
    return template.render(values).encode()


def _text(findings: Findings, whole: bool) -> dict[str, Any]:
    groups = (
        {"WHOLE": findings.whole_text()}
        if whole
        else {why.name: passages for why, passages in findings.telling_passages().items() if passages}
    )
    cells = (cell for passages in groups.values() for passage in passages for cell in passage.cells)
    scale = (
        GapScale.fitting(cell.bits for cell in cells if cell.is_scored) if len(findings.models) == 2 else None
    )

    def shade(cell: Cell) -> Shade:
        return (
            colours.SURPRISE[colours.surprise_level(cell.bits)] if scale is None else scale.shade(cell.bits)
        )

    return {"whole": whole, "groups": groups, "scale": scale, "shade": shade}


def _charts(findings: Findings, per: str) -> dict[str, Any]:
    notes = [model.notes for model in findings.models]
    return {
        "per": per,
        "spread_chart": charts.spread_chart([each.spread for each in notes]),
        "context_chart": charts.context_chart([each.by_context.bins() for each in notes], per),
    }


def _tip(cell: Cell) -> str:
    """A heading, and a line of tab-separated fields for each token. The page's script makes a table of it."""
    is_pair = len(cell.tokens) == 2
    heading = f"{notation.bits(cell.nll)} bits"
    if is_pair:
        lead = f"{_SIDES[cell.nll < 0]} better by {notation.gap(abs(cell.nll))} bits"
        heading = lead if cell.nll else "no difference"
        if kls := [token.kl for token in cell.tokens[1] if token.kl is not None]:
            heading += f" · KL {notation.figure(sum(kls), 3)} nats"
    lines = [
        [
            *[side] * is_pair,
            token.name,
            notation.bits(token.nll),
            notation.probability(token.nll),
            notation.place(token.rank),
            token.first_choice,
        ]
        for side, tokens in zip(_SIDES, cell.tokens, strict=False)
        for token in tokens
    ]
    return "\n".join([heading, *map("\t".join, lines)])


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = files(__package__).joinpath("templates", "tips.js").read_text("utf-8")
    environment.filters |= {
        "figure": notation.figure,
        "bits": notation.bits,
        "gap": notation.gap,
        "percent": notation.percent,
        "probability": notation.probability,
        "place": notation.place,
        "counted": notation.counted,
        "commas": "{:,}".format,
        "mean_bits": charts.mean_bits,
        "tip": _tip,
        "as_id": lambda text: shortened(text, MOST_IN_ID),
        "as_token": lambda text: shortened(text, MOST_IN_TOKEN),
        "as_context": lambda text: shortened_from_left(text, BEFORE),
    }
    environment.globals |= {
        "colours": colours,
        "figure": notation.figure,
        "ratio": notation.ratio,
        "sides": _SIDES,
        "sample_kb": PASSAGE_BYTES * SAMPLED_PASSAGES // 1024,
        "script": Markup(script),
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "version": __version__,
    }
    return environment
