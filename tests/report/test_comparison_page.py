"""The page of two models, in a browser."""

import json
import math
import re

import pytest
import torch

import ppl
from tests import tiny
from tests.analysis.reference import blunt, noisy
from tests.report.looks import LOOKS, find_faults
from tests.report.reading import (
    HOSTILE,
    HOSTILE_SHOWN,
    LN2,
    Plain,
    bits,
    card,
    cells,
    close,
    entered,
    followed,
    number,
    numbers,
    passages,
    rows,
    said,
)

TEXTS = [tiny.prose(30, seed) for seed in range(3)]
LARGE = [tiny.prose(25, seed) for seed in range(60)]


@pytest.fixture(scope="module")
def base():
    return tiny.model(0, context=256)


@pytest.fixture(scope="module")
def other():
    return tiny.model(1, context=256)


@pytest.fixture(autouse=True)
def large_is_not_shown_whole(monkeypatch):
    monkeypatch.setattr("ppl.report.html.documents.WHOLE_BYTES", 2000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "page.html"


def plain(model, texts, tokenizer, prefix=()):
    return [Plain.of(model, [*prefix, *ids]) for ids in tokenizer(texts)["input_ids"]]


def joined(plains, name):
    return torch.cat([getattr(each, name) for each in plains])


def shown_nll(cell, side):
    return sum(number(token[2]) for token in cell["tokens"] if token[0] == side) * LN2


def assert_coloured_for_the_better_model(shown):
    gaps = [(cell["shade"], shown_nll(cell, "other") - shown_nll(cell, "base")) for cell in shown]
    clear = [(shade[0], gap) for shade, gap in gaps if abs(gap) > 1]
    assert len(clear) > 10
    assert [shade for shade, _ in clear] == ["b" if gap > 0 else "o" for _, gap in clear]


def test_a_pair_shows_the_figures_of_plain_logits(visit, path, base, other):
    tokenizer = tiny.tokenizer()
    comparison = ppl.compare(base, other, TEXTS, tokenizer=tokenizer, html=path)
    page, sides = (
        visit(path),
        {"base": plain(base, TEXTS, tokenizer), "other": plain(other, TEXTS, tokenizer)},
    )
    assert passages(page) == TEXTS
    assert page.text_content("#verdict") == comparison.verdict
    shown = cells(page)
    assert_coloured_for_the_better_model(shown)
    for side, plains in sides.items():
        nll = joined(plains, "nll")
        tokens = [token for cell in shown for token in cell["tokens"] if token[0] == side]
        assert [number(token[2]) for token in tokens] == [bits(each) for each in nll]
        assert [number(token[4]) for token in tokens] == (joined(plains, "rank") + 1).tolist()
        assert card(page, side) == close(nll.mean().exp())
        assert max(number(row[1]) for row in rows(page, f"#surprises-{side}")) == bits(nll.max())

    p, q = (joined(plains, "logprobs") for plains in sides.values())
    kl, gaps = (p.exp() * (p - q)).sum(-1), joined(sides["other"], "nll") - joined(sides["base"], "nll")
    assert card(page, "ratio") == close(gaps.mean().exp())
    assert card(page, "kl") == close(kl.mean())
    assert numbers(page, "#kl-percentiles dd")[-1] == close(kl.max())
    assert card(page, "agreement") == close(100 * (p.argmax(-1) == q.argmax(-1)).double().mean())
    sign = gaps.sum().sign()
    worst_first = gaps[(sign * gaps).argsort(descending=True)]
    assert [number(row[3]) for row in rows(page, "#top-tokens")] == [
        close(gap / LN2) for gap in worst_first[:10]
    ]
    by_document = torch.stack(
        [two.nll.sum() - one.nll.sum() for one, two in zip(*sides.values(), strict=True)]
    )
    name, *_, gap = rows(page, "#top-documents")[0]
    worst = int((sign * by_document).argmax())
    assert (int(name.split()[1]), number(gap)) == (worst, close(by_document[worst] / LN2))
    for section, listed in (("tokens", worst_first[:10]), ("documents", by_document[sign * by_document > 0])):
        note = page.text_content(f"#top-{section} > .note")
        assert number(re.search(r"\S+%", note)[0]) == close(100 * listed.sum() / gaps.sum())
        assert "+ where the base is better" in note


def test_different_tokenizers_are_coloured_where_their_edges_meet(visit, path, base, other):
    tokenizers = tiny.tokenizer(320), tiny.tokenizer(280)
    ppl.compare(base, other, TEXTS, tokenizer=tokenizers[0], other_tokenizer=tokenizers[1], html=path)
    page, size = visit(path), len("".join(TEXTS).encode())
    assert passages(page) == TEXTS
    assert "token perplexities cannot be compared" in page.text_content("#verdict")
    assert page.locator("#kl").count() == 0
    for side in ("base", "other"):
        assert "own tokenizer, and cannot be compared" in page.text_content(f"#surprises-{side} > .note")
    shown = cells(page)
    assert_coloured_for_the_better_model(shown)
    for side, model, tokenizer in zip(("base", "other"), (base, other), tokenizers, strict=True):
        nll = joined(plain(model, TEXTS, tokenizer, prefix=[0]), "nll")
        assert card(page, side) == close((nll.sum() / size).exp())
        own = [[token for token in cell["tokens"] if token[0] == side] for cell in shown]
        assert [number(token[2]) for tokens in own for token in tokens] == [bits(each) for each in nll]
        for cell, tokens in zip(shown, own, strict=True):
            if cell["text"].isascii() and cell["text"].isalpha():
                assert "".join(token[1].strip('" ') for token in tokens) == cell["text"]


@pytest.mark.parametrize("size", [320, 280], ids=["one tokenizer", "two"])
def test_a_large_corpus_shows_where_each_model_gains_most(check_looks, path, base, other, size):
    tokenizers = tiny.tokenizer(320), tiny.tokenizer(size)
    comparison = ppl.compare(
        base, other, LARGE, tokenizer=tokenizers[0], other_tokenizer=tokenizers[1], bos="document", html=path
    )
    sides = (plain(*side, prefix=[0]) for side in zip((base, other), [LARGE] * 2, tokenizers, strict=True))
    gaps = torch.stack([two.nll.sum() - one.nll.sum() for one, two in zip(*sides, strict=True)])
    chosen = [at for lead in (gaps, -gaps) for at in lead.argsort(descending=True)[:4] if lead[at] > 0]
    page = check_looks(path)
    assert passages(page) == [LARGE[at] for at in chosen]
    assert numbers(page, ".where b") == [close(gaps[at].abs() / LN2) for at in chosen]
    lead = gaps * gaps.sum().sign()
    listed = [LARGE[at] for at in lead.argsort(descending=True)[:10] if lead[at] > 0]
    assert passages(page, "#top-documents") == listed
    assert entered(page, page.locator("#top-documents a").last) == listed[-1]
    low, high = page.text_content("#ratio .note").removeprefix("95%: ").split(" to ")
    assert [number(low), number(high)] == [close(bound) for bound in comparison.ratio_interval]


def test_a_model_against_itself_is_even(visit, path, base):
    ppl.compare(base, base, TEXTS, tokenizer=tiny.tokenizer(), html=path)
    page = visit(path)
    assert {cell["shade"] for cell in cells(page)} == {"even"}
    assert (card(page, "ratio"), card(page, "agreement")) == (1, 100)


@pytest.mark.parametrize(
    ("count", "verdict", "interval", "chance"),
    [
        (
            3,
            "too short",
            "no interval: it needs about 5 KB of text",
            "That cannot be told from so little text.",
        ),
        (60, "holds 1", "95%: 1.000 to 1.000", "There is no difference to test"),
    ],
)
def test_without_a_winner_the_page_says_why(check_looks, path, base, count, verdict, interval, chance):
    ppl.compare(base, base, LARGE[:count], tokenizer=tiny.tokenizer(), html=path)
    page = check_looks(path)
    assert re.fullmatch(f"No winner: .*{verdict}.*", page.text_content("#verdict"))
    assert page.text_content("#ratio .note") == interval
    assert said(page, "#chance dd").startswith(chance)
    assert page.locator("#top-tokens, #top-documents, #causes, #kinds").count() == 0


@pytest.mark.parametrize("size", [320, 280], ids=["one tokenizer", "two"])
def test_a_model_that_fails_on_line_breaks_is_shown_to(visit, path, base, size):
    tokenizers, other = (tiny.tokenizer(320), tiny.tokenizer(size)), tiny.model(0, context=256)
    (line_break,) = tokenizers[1].encode("\n")
    other.lm_head.bias = torch.nn.Parameter(torch.zeros(320).index_fill(0, torch.tensor(line_break), -200))
    texts = ["the river\n1984\ncold stone\n", "a light\nwarm!\n"]
    ppl.compare(
        base, other, texts, tokenizer=tokenizers[0], other_tokenizer=tokenizers[1], bos="document", html=path
    )
    totals, on_breaks = [], []
    for model, tokenizer in zip((base, other), tokenizers, strict=True):
        nll, ids = (
            joined(plain(model, texts, tokenizer, [0]), "nll"),
            torch.tensor(tokenizer.encode("".join(texts))),
        )
        totals.append(nll.sum())
        on_breaks.append(nll[ids == tokenizer.encode("\n")[0]].sum())
    page, gap = visit(path), on_breaks[1] - on_breaks[0]
    kinds = rows(page, "#kinds")
    assert [kinds[0][0], *map(number, kinds[0][1:5])] == [
        "line breaks and spacing",
        *map(close, (100 * 5 / len("".join(texts)), on_breaks[0] / LN2, on_breaks[1] / LN2, gap / LN2)),
    ]
    assert [sum(number(row[at]) for row in kinds) for at in (2, 3)] == [close(each / LN2) for each in totals]
    assert "By kind of text, the largest part is on line breaks and spacing" in said(page, "#causes")
    bars = page.locator("#kinds .bar [style]").evaluate_all("all => all.map(it => it.offsetWidth)")
    assert bars[0] > 5 * max(bars[1:])


def test_on_a_phone_the_legends_names_stay_under_their_colours(visit, path):
    # A near copy has the longest numbers in its legend.
    ppl.compare(tiny.model(), noisy(1e-5), TEXTS[0], tokenizer=tiny.tokenizer(), html=path)
    page = visit(path)
    assert find_faults(page, LOOKS["phone"]) == []
    assert page.text_content(".swatches .b1") == "0.001"
    swatches, left, right = (
        page.locator(f".scale > {it}").bounding_box() for it in (".swatches", ".base", ".other")
    )
    assert left["y"] == right["y"] == pytest.approx(swatches["y"] + swatches["height"], abs=1)
    assert (left["x"], right["x"] + right["width"]) == pytest.approx(
        (swatches["x"], swatches["x"] + swatches["width"]), abs=1
    )


def test_token_ids_are_compared_by_their_numbers(visit, path, base, other):
    ids = [[9, 5, 6, 7, 8], [30, 31, 32]]
    ppl.compare(base, other, ids, html=path)
    page = visit(path)
    assert passages(page) == ["⟨9⟩⟨5⟩⟨6⟩⟨7⟩⟨8⟩", "⟨30⟩⟨31⟩⟨32⟩"]
    gaps = torch.cat([tiny.plain_nll(other, each) - tiny.plain_nll(base, each) for each in ids])
    worst = int((gaps * gaps.sum().sign()).argmax())
    assert page.text_content("#top-tokens mark") == f"⟨{[5, 6, 7, 8, 31, 32][worst]}⟩"
    assert number(rows(page, "#top-tokens")[0][3]) == close(gaps[worst] / LN2)
    assert followed(page, page.locator("#top-documents a").first) in passages(page)


def test_hostile_text_stays_text_at_a_phones_width(visit, path, base, other):
    ppl.compare(base, other, [HOSTILE, "<img src=x>" * 9], tokenizer=tiny.tokenizer(), html=path)
    page = visit(path, width=340)
    assert passages(page)[0] == HOSTILE_SHOWN
    assert len(rows(page, "#top-tokens")) == 10
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert not set("\x00\x07\x1b\x9b\u202e") & set(page.content())
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_tokens_that_either_model_rules_out(visit, path):
    models = tiny.model(0), tiny.model(1)
    for model, never in zip(models, ([5, 7], [6, 7]), strict=True):
        model.lm_head.bias = torch.nn.Parameter(
            torch.zeros(320).index_fill(0, torch.tensor(never), -math.inf)
        )
    ppl.compare(*models, [[9, 5, 6, 7]], html=path)
    page = visit(path)
    assert [cell["shade"] for cell in cells(page)] == ["o3", "b3", "even"]
    assert "Each model gives a token probability 0" in said(page, "#chance")
    assert (card(page, "base"), card(page, "other"), page.text_content("#ratio .value")) == (
        math.inf,
        math.inf,
        "–",
    )


def test_a_gap_at_a_windows_start_is_marked_and_quoted_as_the_models_read_it(visit, path, base, other):
    tokenizer, text = (
        tiny.tokenizer(),
        "the penguin reads a long text in the cold fridge, and seven quickly. " * 3,
    )
    comparison = ppl.compare(base, other, text, tokenizer=tokenizer, window=12, stride=12, html=path)
    ids, listed = tokenizer.encode(text), visit(path).locator("#top-tokens tbody tr").all()
    assert any(token.short_context for token in comparison.top_tokens)
    for token, row in zip(comparison.top_tokens, listed, strict=True):
        seen = ids[token.position // 12 * 12 : token.position]
        before = row.locator(".quote").evaluate("quote => quote.firstChild.textContent")
        assert before.removeprefix("…") == tokenizer.decode(seen)[-43:]
        assert ("at a window's start" in row.text_content()) == (token.position > 12 and len(seen) <= 8)


def test_the_verdict_names_the_winner_as_text(visit, path):
    models = tiny.model(0), blunt()
    models[0].name_or_path, models[1].name_or_path = "org/sharp", "<u>blunt\x1b"
    ppl.compare(*models, LARGE, tokenizer=tiny.tokenizer(), html=path)
    verdict = visit(path).text_content("#verdict")
    assert re.fullmatch(
        r"The other model wins: the perplexity of <u>blunt\\x1b is [\d.]+% lower than that of org/sharp\.",
        verdict,
    )


def test_saved_runs_show_their_sums_and_say_why_no_more(visit, path, tmp_path, base, other):
    tokenizer, folders = tiny.tokenizer(), (tmp_path / "base", tmp_path / "other")
    (tmp_path / "rows.json").write_text(json.dumps(TEXTS, indent=0))
    for model, folder in zip((base, other), folders, strict=True):
        ppl.perplexity(model, ppl.read(tmp_path / "rows.json"), tokenizer=tokenizer, out=folder)
    ppl.compare_runs(*folders, html=path)
    page = visit(path)
    base_nll, nll = (joined(plain(model, TEXTS, tokenizer), "nll") for model in (base, other))
    assert card(page, "ratio") == close((nll - base_nll).mean().exp())
    assert "two saved runs" in page.text_content("#saved-runs")
    gaps = torch.stack(
        [
            two.nll.sum() - one.nll.sum()
            for one, two in zip(*(plain(m, TEXTS, tokenizer) for m in (base, other)), strict=True)
        ]
    )
    worst = int((gaps * gaps.sum().sign()).argmax())
    name, *_, gap = rows(page, "#top-documents")[0]
    assert re.search(rf"rows.json:{worst + 2}$", name)
    assert number(gap) == close(gaps[worst] / LN2)
    assert page.locator("a").count() == 0
    assert passages(page) == []
