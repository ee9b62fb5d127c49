"""A text coloured by surprise, for a terminal. Where there is no colour, a line for each token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ppl.report.characters import find_clusters, make_printable, name_token
from ppl.report.colours import SURPRISE, SURPRISE_EDGES, SURPRISE_LABELS, Shade, shade_surprise
from ppl.report.notation import format_bits, format_probability, format_rank
from ppl.results.tokens import TokenScore, TokenScores
from ppl.table import Table

_STYLES = tuple(f"{shade.ink} on {shade.background}" for shade in SURPRISE)
# Rounded to sixteen colours, neighbouring shades would be the same.
_SIXTEEN_STYLES = (
    "black on bright_white",
    "black on white",
    "black on bright_yellow",
    "black on yellow",
    "bright_white on red",
    "bold underline bright_white on red",
)
_UNSCORED = "dim"
_MOST_SURPRISING = 5
_BAR_COLUMN = 10
_LAYOUT = ("<18", ">6", f"<{_BAR_COLUMN}", ">17", ">9", "<0")


@dataclass(frozen=True)
class ColouredTokens:
    """A text's tokens for rich to print, in the colours that the console has."""

    tokens: TokenScores

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if console.color_system is None or console.no_color:
            yield from _list_tokens(_name_tokens(self.tokens))
            return
        has_many = console.color_system in ("256", "truecolor")
        styles = dict(zip(SURPRISE, _STYLES if has_many else _SIXTEEN_STYLES, strict=True))
        for block in (_colour_text(self.tokens, styles), _draw_legend(styles)):
            yield from (block, Text())
        yield Text("Most surprising", "bold")
        scored = [(name, token) for name, token in _name_tokens(self.tokens) if token.bits is not None]
        yield from _list_tokens(nlargest(_MOST_SURPRISING, scored, key=lambda named: named[1].bits or 0))


def _colour_text(tokens: TokenScores, styles: Mapping[Shade, str]) -> Text:
    text, texts = Text(), tokens.text
    for cluster in find_clusters(texts):
        bits = [token.bits for token in tokens[cluster] if token.bits is not None]
        style = styles[shade_surprise(sum(bits))] if bits else _UNSCORED
        # A line break has no width to colour.
        text.append(make_printable("".join(texts[cluster]), keep="\n").replace("\n", "↵\n"), style)
    text.remove_suffix("\n")
    return text


def _draw_legend(styles: Mapping[Shade, str]) -> Text:
    swatches = [(f" {label} ", style) for label, style in zip(SURPRISE_LABELS, styles.values(), strict=True)]
    return Text.assemble("Bits of surprise  ", *swatches, "  ", ("not scored", _UNSCORED))


def _name_tokens(tokens: TokenScores) -> list[tuple[str, TokenScore]]:
    """Each token with its name. One with no text of its own is named for the character that it begins."""
    named, following = [], ""
    for token in reversed(tokens):
        following = token.text or following
        name = f'"{make_printable(following)}"'
        named.append((name if token.text else f"part of {name}", token))
    return named[::-1]


def _list_tokens(named: Sequence[tuple[str, TokenScore]]) -> Iterator[Text]:
    rows: list[Sequence[str]] = []
    for name, token in named:
        if token.logprob is None or token.bits is None or token.rank is None:
            rows.append((name, "", "not scored"))
            continue
        nll = abs(token.logprob)
        bar = "#" * round(_BAR_COLUMN * min(token.bits / SURPRISE_EDGES[-1], 1))
        choice = " " + name_token(token.first_choice or "")
        rows.append((name, format_bits(nll), bar, format_probability(nll), format_rank(token.rank), choice))
    header = "token", "bits", "", "probability", "rank", " first choice"
    return map(Text, Table(rows, header, layout=_LAYOUT).format_rows())
