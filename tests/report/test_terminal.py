import io
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console
from rich.text import Text

import ppl
from ppl.report.text.tokens import ColouredTokens
from tests import tiny
from tests.report.reading import HOSTILE, HOSTILE_SHOWN, SPLIT, Plain, bits, close, number

COLOUR = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture(scope="module")
def scorer():
    return ppl.Scorer(tiny.model(context=256), tiny.tokenizer())


def printed(tokens, **settings):
    file = io.StringIO()
    Console(file=file, width=400, **{"no_color": False} | settings).print(ColouredTokens(tokens))
    return file.getvalue()


@pytest.mark.parametrize("colours", ["truecolor", None])
def test_escapes_and_markup_stay_text(scorer, colours):
    output = printed(scorer.tokens(HOSTILE), color_system=colours)
    shown = COLOUR.sub("", output)
    assert not set("\x00\x07\x1b\x9b\u202e") & set(shown)
    assert "\x1b[31m" not in output
    names = re.findall(r'^"(.*?)" +(?:not scored|[\d.]+ )', shown, re.MULTILINE)
    assert (shown.splitlines()[0] if colours else "".join(names)) == HOSTILE_SHOWN


def test_no_colour_changes_within_a_character(scorer):
    line = printed(scorer.tokens("a" + "".join(SPLIT)), color_system="truecolor").splitlines()[0]
    assert [piece for piece in COLOUR.split(line) if piece] == ["a", *SPLIT]


@pytest.mark.parametrize("colours", ["truecolor", "256", "standard"])
def test_each_token_has_the_colour_that_the_legend_gives_its_bits(colours):
    amounts = {"<2": 0.5, "2–5": 3, "5–8": 7, "8–12": 9, "12–16": 15, "≥16": math.inf}
    tokens = [ppl.TokenScore("x", 0, -amount * math.log(2), 1.0, 0, "x") for amount in amounts.values()]
    output = printed(ppl.TokenScores(tuple(tokens), None), color_system=colours)
    text, _, legend = map(Text.from_ansi, output.splitlines()[:3])
    styles = {legend.plain[span.start : span.end].strip(): span.style for span in legend.spans}
    assert [span.style for span in text.spans] == [styles[label] for label in amounts]
    assert len({span.style for span in text.spans}) == len(amounts)


@pytest.mark.parametrize("settings", [{"color_system": None}, {"color_system": "256", "no_color": True}])
def test_without_colour_each_token_has_a_line_of_figures(scorer, settings):
    text = "the penguin reads a long text in the cold fridge"
    plain = Plain.of(tiny.model(context=256), tiny.tokenizer().encode(text))
    _, first, *lines = printed(scorer.tokens(text), **settings).splitlines()
    assert first.endswith("not scored")
    figures = [
        re.search(r" ([\d.]+) #* +(\S+%|1 in \S+(?: [a-z]+)?) +(\S+)", line).groups() for line in lines
    ]
    assert [tuple(map(number, each)) for each in figures] == [
        (bits(nll), close(100 * math.exp(-nll)), rank + 1)
        for nll, rank in zip(plain.nll.tolist(), plain.rank.tolist(), strict=True)
    ]


def test_it_imports_no_heavy_library():
    code = "import sys, ppl.report.text.tokens; print(*{'torch', 'transformers', 'matplotlib'} & set(sys.modules))"
    root = Path(ppl.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split() == []
