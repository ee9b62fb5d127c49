"""The sentences at the top of a page and the kinds of text, against the numbers that they follow from."""

import math
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.report.html import sentences
from ppl.report.html.kinds import LossByKind, Part, list_kinds
from ppl.report.notation import name_winner
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.scoring.token_table import TokenTable

SPECIAL = 9


def pair(base, other, interval=None, own=(None, None), **fields):
    """Two perplexities on 100 tokens in 20 documents."""
    sides = (
        Result(100 * math.log(it), 100, "", at, documents=20)
        for it, at in zip((base, other), own, strict=True)
    )
    return Comparison(*sides, interval, **fields)


def join(markups):
    return " ".join(each.striptags() for each in markups)


@pytest.mark.parametrize(
    ("comparison", "words", "cell"),
    [
        (
            pair(10, 11, (1.05, 1.15), ((9, 10.4), (10.5, 12))),
            r"Yes\. .* 1\.0500 to 1\.150, does not include 1\.",
            "base",
        ),
        (
            pair(11, 10, (0.8, 0.95), ((9, 13), (8, 12))),
            r"Yes\. .* own intervals overlap, but that does not matter.*",
            "other",
        ),
        (pair(11, 10, (0.8, 0.95), ((9, 13), (8, 12)), per="byte"), r"Yes\. .*does not include 1\.", "other"),
        (
            pair(10, 11, (0.9, 1.3), ((9, 13), (8, 12))),
            r"No\. .* includes 1, .* which model is better\.",
            "tie",
        ),
        (pair(10, 10, (1, 1)), "There is no difference to test.*", "tie"),
        (
            pair(10, 11),
            r"That cannot be told from so little text\..* is 10\.0% higher than the base's\.",
            "too little text",
        ),
        (pair(10, 8), r".* is 20\.0% lower than the base's\.", "too little text"),
        (pair(10, 35), r".* is 3\.50 times the base's\.", "too little text"),
        (pair(10, math.inf), ".* The other model gives a token probability 0.*", "infinite loss"),
        (pair(math.inf, 10), ".* The base model gives a token probability 0.*", "infinite loss"),
    ],
)
def test_whether_a_difference_is_beyond_chance(comparison, words, cell):
    assert re.fullmatch(words, sentences.describe_chance(comparison))
    assert name_winner(comparison) == cell


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        (
            [pair(10, 11, (1.05, 1.2)), pair(10, 15, (0.9, 2)), pair(10, 9)],
            r"loses most on “1”, .* 50\.0% higher .* could be chance\. Its largest loss that is beyond chance is on “0”"
            r".* It gains most on “2”, .* 10\.0% lower .* too little text to rule out chance\.",
        ),
        (
            [pair(10, 12, (1.1, 1.3)), pair(10, 11, (1.05, 1.2))],
            r"loses most on “0”, [^“]* That is beyond chance\.",
        ),
        (
            [pair(10, 9), pair(10, 5, (0.4, 0.6))],
            r"is worse on no group\. It gains most on “1”, .* beyond chance\.",
        ),
        ([pair(10, 10), pair(math.inf, math.inf)], r"is worse on no group\."),
        (
            [pair(math.inf, math.inf), pair(math.inf, 3), pair(3, math.inf)],
            r"loses most on “2”, where the other model gives a token probability 0\. "
            r"It gains most on “1”, where the base model gives a token probability 0\.",
        ),
    ],
)
def test_which_group_was_hurt_most(groups, words):
    found = sentences.describe_hurt("<i>", {str(at): group for at, group in enumerate(groups)}, True)
    assert re.fullmatch(f"By <i>, the other model {words}", join(found))


@pytest.mark.parametrize("sign", [1, -1], ids=["base wins", "other wins"])
@pytest.mark.parametrize(
    ("gaps", "words"),
    [
        ((70, 25, 5), "a (80.0% of the text): 70.0% of the gap."),
        (
            (60, 10, 30),
            "a (80.0% of the text): 60.0% of the gap. Another 30.0% is on c, with only 2.00% of the text.",
        ),
        (
            (-50, 0, 150),
            "c (2.00% of the text): more than the whole gap, since the rest leans the other way.",
        ),
    ],
)
def test_what_made_most_of_the_gap(sign, gaps, words):
    kinds = [
        Part(*part, 200, 200 + sign * gap) for *part, gap in zip("abc", (0.8, 0.18, 0.02), gaps, strict=True)
    ]
    found = sentences.describe_causes(pair(math.exp(6), math.exp(6 + sign)), kinds, [sign * 30, sign * 10])
    assert join(found) == (
        f"By kind of text, the largest part is on {words} "
        "Of the 20 documents, the 2 with the largest gaps make 40.0% of the gap."
    )


@pytest.mark.parametrize("comparison", [pair(3, 3), pair(3, math.inf), pair(math.inf, math.inf)])
def test_a_gap_of_nothing_or_of_infinity_has_no_shares(comparison):
    assert not list(
        sentences.describe_causes(comparison, [Part("a", 0.5, 1, 2), Part("b", 0.5, 2, 1)], [1.0])
    )


def name_kind(text, at):
    """The kind of one byte. The end of a text counts as spacing."""
    byte = text[at + 1 : at + 2] if text[at : at + 1] == b" " else text[at : at + 1]
    if not byte.strip():
        return "line breaks and spacing"
    if not byte.isascii():
        return "characters outside ASCII"
    return "letters" if byte.isalpha() else "digits" if byte.isdigit() else "punctuation and symbols"


@given(
    st.lists(st.text("aZ7 \n\t.é", min_size=1, max_size=12), min_size=1, max_size=3), st.integers(0, 2**32)
)
def test_each_tokens_loss_is_spread_over_the_kinds_of_its_bytes(texts, seed):
    random, rows, expected, sizes = np.random.default_rng(seed), [], Counter(), Counter()
    documents = [Document(index, "text", text.encode()) for index, text in enumerate(texts)]
    for document in documents:
        # Some tokens have no bytes, and some are not scored.
        edges = np.sort([0, *random.integers(document.size + 1, size=5), document.size]).tolist()
        for at in sorted(random.choice(6, 4, replace=False)):
            (start, stop), token, nll = edges[at : at + 2], random.integers(5, 10), random.random()
            rows.append((2 * document.index + at // 3, document.index, start, stop - start, token, nll))
            for byte in range(start, max(stop, start + 1)):
                kind = "special tokens" if token == SPECIAL else name_kind(document.text, byte)
                expected[kind] += nll / max(stop - start, 1)
                sizes[kind] += stop > start
    names = "window", "document", "offset", "bytes", "token", "nll"
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    kinds = LossByKind(2, [SPECIAL])
    kinds.update(
        Chunk(0, documents, "", None, {}, {}, None),
        TokenTable(columns | {"nll": columns["nll"][:, None] * [1, 3]}),
    )
    assert {it.name: (it.share, it.base_nll, it.nll) for it in list_kinds([kinds])} == {
        kind: pytest.approx((sizes[kind] / max(sizes.total(), 1), nll, 3 * nll))
        for kind, nll in expected.items()
    }
