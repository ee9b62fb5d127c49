"""Properties of the pure parts, against their definitions."""

import math
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl.report import notation
from ppl.report.characters import make_printable, shorten, shorten_from_left
from ppl.report.html.excerpts import Excerpt, Speller, make_passage
from ppl.report.tables import tabulate_ranked_groups
from ppl.results.corpus import Result
from ppl.scoring.token_table import TokenTable

BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def test_no_control_character_of_unicode_is_left():
    shown = set(make_printable("".join(map(chr, range(0x10000)))))
    assert not {unicodedata.category(character) for character in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert not set(map(unicodedata.bidirectional, shown)) & BIDI_CONTROLS


@given(st.text(st.characters(categories=["L", "M", "N", "P", "S", "Zs"]) | st.just("\u200d")))
def test_ordinary_text_is_left_as_it_is(text):
    assert make_printable(text) == text


@given(st.lists(st.sampled_from(["a", "世", "\n", "\x1b", "\u202e", "👨\u200d👩"])), st.integers(1, 20))
def test_a_text_is_shortened_between_whole_characters(characters, most):
    spelled = [make_printable(character) for character in characters]
    whole, cuts = "".join(spelled), range(len(spelled))
    starts, ends = (
        ["".join(spelled[:at]) + "…" for at in cuts],
        ["…" + "".join(spelled[at + 1 :]) for at in cuts],
    )
    for cut, choices in ((shorten, starts), (shorten_from_left, ends)):
        expected = max((choice for choice in [whole, *choices] if len(choice) <= most), key=len)
        assert cut("".join(characters), most) == expected


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (notation.format_number, 12345.6, "12,346"),
        (notation.format_number, 99.9999, "100.0"),
        (notation.format_number, 3e38, "3.000e+38"),
        (notation.format_percent, 0.99973, "99.97%"),
        (notation.format_percent, 1.0, "100%"),
        (notation.format_percent, 2.86e-8, "1 in 35 million"),
        (notation.format_percent, 1 / 999_900, "1 in 1 million"),
        (notation.format_percent, 1 / 123_456, "1 in 123,000"),
        (notation.format_percent, 1.2e-5, "0.00120%"),
        (notation.format_percent, 1e-320, "1 in 10^320"),
        (notation.format_ratio, 1.000321, "1.000321"),
        (notation.format_probability, math.inf, "0%"),
        (notation.format_rank, 0, "1st"),
        (notation.format_rank, 111, "112th"),
        (notation.format_rank, 1021, "1,022nd"),
    ],
)
def test_notation(write, value, text):
    assert write(value) == text


@given(st.text("a é世🦊", min_size=1, max_size=20), st.data())
def test_two_tokenizations_are_cut_where_both_have_an_edge(text, data):
    encoded, readings, all_edges = text.encode(), [], []
    for _ in range(2):
        edges = np.array(sorted({0, len(encoded), *data.draw(st.sets(st.integers(0, len(encoded))))}))
        at = np.arange(len(edges) - 1)
        # Each token's loss is its size, so a cell's tokens should cost both models alike.
        columns = {"start": edges[:-1], "stop": edges[1:], "nll": np.diff(edges).astype(float)}
        rows = TokenTable(columns | {"position": at, "rank": at, "argmax": at, "short_context": 0 * at})
        readings.append(Speller(None).spell(Excerpt(0, "", encoded, None, rows, (False, False))))
        all_edges.append(set(edges.tolist()))
    cells = make_passage(readings).cells
    assert "".join(cell.text for cell in cells) == text
    assert all(cell.text and cell.nll == 0 for cell in cells)
    assert sum(token.nll for cell in cells for token in cell.tokens[0]) == len(encoded)
    whole_characters = {len(encoded[:edge].decode(errors="ignore")) for edge in set.intersection(*all_edges)}
    assert len(cells) == len(whole_characters) - 1


@pytest.mark.parametrize(("count", "left_out"), [(3, 0), (50, 0), (51, 1), (1000, 950)])
def test_of_very_many_groups_the_middle_is_left_out(count, left_out):
    groups = {str(at): Result(math.log(at), 1, "") for at in range(1, count + 1)}
    (table,) = tabulate_ranked_groups(Result(1, 1, "", groups={"field": groups}))
    *rows, average = table.rows
    descending = list(map(str, range(count, 0, -1)))
    gap = [f"({left_out} more in --json)"] if left_out else []
    assert [row[0] for row in rows] == descending[:25] + gap + descending[25 + left_out :]
    assert float(average[3]) == pytest.approx((count + 1) / 2)
