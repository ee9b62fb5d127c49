"""A text coloured by surprise, for a terminal. Where there is no colour, a line for each token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ppl.report import notation
from ppl.report.characters import clusters, printable, token_name
from ppl.report.colours import SURPRISE, SURPRISE_EDGES, SURPRISE_LABELS, Shade, surprise_shade
from ppl.tokens import TokenScore, TokenScores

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
_TOKEN_COLUMN = 18
_BAR_COLUMN = 10


@dataclass(frozen=True)
class ColouredTokens:
    """A text's tokens for rich to print, in the colours that the console has."""

    tokens: TokenScores

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if console.color_system is None or console.no_color:
            yield from _lines(_named(self.tokens))
            return
        has_many = console.color_system in ("256", "truecolor")
        styles = dict(zip(SURPRISE, _STYLES if has_many else _SIXTEEN_STYLES, strict=True))
        yield from (
            _text(self.tokens, styles),
            Text(),
            _legend(styles),
            Text(),
            Text("Most surprising", "bold"),
        )
        scored = [(name, token) for name, token in _named(self.tokens) if token.bits is not None]
        yield from _lines(nlargest(_MOST_SURPRISING, scored, key=lambda named: named[1].bits or 0))


def _text(tokens: TokenScores, styles: Mapping[Shade, str]) -> Text:
    text, texts = Text(), tokens.text
    for cluster in clusters(texts):
        bits = [token.bits for token in tokens[cluster] if token.bits is not None]
        style = styles[surprise_shade(sum(bits))] if bits else _UNSCORED
        # A line break has no width to colour.
        text.append(printable("".join(texts[cluster]), keep="\n").replace("\n", "↵\n"), style)
    text.remove_suffix("\n")
    return text


def _legend(styles: Mapping[Shade, str]) -> Text:
    swatches = [(f" {label} ", style) for label, style in zip(SURPRISE_LABELS, styles.values(), strict=True)]
    return Text.assemble("Bits of surprise  ", *swatches, "  ", ("not scored", _UNSCORED))


def _named(tokens: TokenScores) -> list[tuple[str, TokenScore]]:
    """A token with no text of its own is named for the character that it begins."""
    named, following = [], ""
    for token in reversed(tokens):
        following = token.text or following
        named.append(
            (f'"{printable(token.text)}"' if token.text else f'part of "{printable(following)}"', token)
        )
    return named[::-1]


def _lines(named: Sequence[tuple[str, TokenScore]]) -> Iterator[Text]:
    yield _line("token", "bits", "", "probability", "rank", "first choice")
    for name, token in named:
        if token.logprob is None or token.bits is None or token.rank is None:
            yield _line(name, "", "not scored")
            continue
        nll = abs(token.logprob)
        bar = "#" * round(_BAR_COLUMN * min(token.bits / SURPRISE_EDGES[-1], 1))
        choice = token_name(token.first_choice or "")
        yield _line(
            name, notation.bits(nll), bar, notation.probability(nll), notation.place(token.rank), choice
        )


def _line(name: str, bits: str, bar: str, probability: str = "", rank: str = "", choice: str = "") -> Text:
    name += " " * (_TOKEN_COLUMN - cell_len(name))
    return Text(f"{name} {bits:>6} {bar:<{_BAR_COLUMN}} {probability:>17} {rank:>9}  {choice}".rstrip())
