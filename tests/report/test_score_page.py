"""The page of one model, in a browser."""

import io
import math
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import ppl
from tests import tiny
from tests.report.looks import LOOKS, find_faults
from tests.report.reading import (
    HOSTILE,
    HOSTILE_SHOWN,
    LN2,
    SPLIT,
    Plain,
    bits,
    card,
    cells,
    close,
    number,
    numbers,
    passages,
    rows,
)

TEXT = tiny.prose(60)


@pytest.fixture(scope="module")
def scorer():
    return ppl.Scorer(tiny.model(context=512), tiny.tokenizer())


@pytest.fixture(scope="module")
def ids():
    return tiny.tokenizer().encode(TEXT)


@pytest.fixture(scope="module")
def plain(ids):
    return Plain.of(tiny.model(context=512), ids)


@pytest.fixture(scope="module")
def path(scorer, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "score.html"
    scorer.score(TEXT, html=path)
    return path


@pytest.fixture
def write(scorer, tmp_path):
    def written(texts, scorer=scorer):
        scorer.score(texts, html=tmp_path / "page.html")
        return tmp_path / "page.html"

    return written


def test_every_token_shows_the_figures_of_plain_logits(visit, path, plain):
    page, tokenizer = visit(path), tiny.tokenizer()
    assert passages(page) == [TEXT]
    shown = cells(page)
    tokens = [token for cell in shown for token in cell["tokens"]]
    assert [number(token[1]) for token in tokens] == [bits(nll) for nll in plain.nll]
    assert [number(token[2]) for token in tokens] == [close(100 * math.exp(-nll)) for nll in plain.nll]
    assert [number(token[3]) for token in tokens] == (plain.rank + 1).tolist()
    choices = [
        (token[4], tokenizer.decode(id)) for token, id in zip(tokens, plain.choice.tolist(), strict=True)
    ]
    words = [(name, text) for name, text in choices if text.strip(" ").isalnum()]
    assert len(words) > 10
    assert [name for name, _ in words] == [f'"{text}"' for _, text in words]
    for cell in shown:
        total = sum(number(token[1]) for token in cell["tokens"])
        assert cell["shade"] == f"s{sum(total >= edge for edge in (2, 5, 8, 12, 16))}"


def test_the_summaries_equal_those_of_plain_logits(visit, path, plain, scorer):
    page, descending = visit(path), plain.nll.sort(descending=True)
    assert card(page, "perplexity") == close(plain.nll.mean().exp())
    assert card(page, "bits-per-token") == close(plain.nll.mean() / LN2)
    assert card(page, "first-choices") == close(100 * (plain.rank == 0).double().mean())
    assert numbers(page, "#surprises dd") == [close(descending.values[k:].mean().exp()) for k in (0, 1)]
    surprises, inside = rows(page, "#surprises .inside"), plain.nll[1:].topk(10)
    assert [number(row[1]) for row in surprises] == [bits(nll) for nll in inside.values]
    assert [number(row[0].split()[-1]) for row in surprises] == (inside.indices + 2).tolist()
    counts, _ = np.histogram(plain.nll / LN2, [*range(21), math.inf])
    assert [number(row[1]) for row in rows(page, "#spread")] == counts.tolist()
    # Row i has i + 1 tokens of context.
    bins = [plain.nll[low:high] for low, high in pairwise([0, 1, 2, 4, 8, 16, 32, 64, 128, 256])]
    assert [(number(row[1]), number(row[2])) for row in rows(page, "#context")] == [
        (len(nll), close(nll.mean() / LN2)) for nll in bins if len(nll)
    ]
    assert page.locator("figure svg").count() == 2
    assert page.text_content("#signature code") == scorer.score(TEXT).signature


def test_hover_and_the_keyboard_show_a_tokens_figures(visit, path, plain):
    page = visit(path)
    tip, tokens = page.get_by_role("tooltip"), page.locator(".passage [tabindex]")

    def shown_bits():
        assert tip.is_visible()
        return number(rows(page, "#tip")[0][1])

    assert not tip.is_visible()
    tokens.first.hover()
    assert shown_bits() == bits(plain.nll[0])
    page.mouse.move(0, 0)
    assert not tip.is_visible()
    page.keyboard.press("Tab")
    assert shown_bits() == bits(plain.nll[0])
    count = len(rows(page, "#tip"))
    page.keyboard.press("ArrowRight")
    assert shown_bits() == bits(plain.nll[count])
    top = page.locator(":focus").bounding_box()["y"]
    page.keyboard.press("ArrowDown")
    assert 20 < page.locator(":focus").bounding_box()["y"] - top < 40
    page.keyboard.press("End")
    assert number(rows(page, "#tip")[-1][1]) == bits(plain.nll[-1])
    page.keyboard.press("Escape")
    assert not tip.is_visible()
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.tagName") == "SUMMARY"


def test_markup_braces_and_escapes_stay_text(visit, write, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "the penguin", "id": "<b>{{ 1 }}\\u001b"}\n' * 2)
    model = tiny.model(context=512)
    model.name_or_path = "</title><u>\x1b"
    scorer = ppl.Scorer(model, tiny.tokenizer())
    page = visit(write(HOSTILE, scorer))
    assert passages(page) == [HOSTILE_SHOWN]
    assert page.title() == page.text_content("h1") == r"Perplexity of </title><u>\x1b"
    assert (page.locator("script").count(), page.locator("img, u").count()) == (1, 0)
    assert not set("\x00\x07\x1b\x9b\u202e") & set(page.content())
    page = visit(write(ppl.read(tmp_path / "rows.jsonl", id_field="id")))
    assert page.locator(".where").first.text_content().endswith(r"rows.jsonl, line 1 (<b>{{ 1 }}\x1b)")


@pytest.mark.parametrize("as_ids", [False, True])
def test_characters_split_across_tokens_show_whole(visit, write, as_ids):
    text = "a" + "".join(SPLIT)
    ids = tiny.tokenizer().encode(text)
    page = visit(write([ids] if as_ids else text))
    shown = cells(page)
    assert [cell["text"] for cell in shown] == SPLIT
    assert all(len(cell["tokens"]) > 1 for cell in shown)
    assert sum(len(cell["tokens"]) for cell in shown) == len(ids) - 1
    assert "\ufffd" not in page.content()


def test_only_a_completion_is_coloured(visit, write):
    page = visit(write([{"prompt": "the penguin reads", "completion": " a long text"}, "", "cold river"]))
    assert passages(page) == ["the penguin reads a long text", "cold river"]
    coloured = page.locator(".passage").first.locator("[tabindex]").all_text_contents()
    assert "".join(coloured).replace(" ", "") == "alongtext"


def test_only_the_assistants_turns_are_coloured(visit, write):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    chat = [{"role": role, "content": text} for role, text in [("user", "cold"), ("assistant", "warm")] * 2]
    page = visit(write([chat], ppl.Scorer(tiny.model(context=512), tokenizer)))
    assert passages(page) == [tokenizer.apply_chat_template(chat, tokenize=False)]
    assert "".join(cell["text"] for cell in cells(page)) == f"warm{tiny.BOS}" * 2


@pytest.mark.parametrize("first", [0, 9], ids=["with a BOS", "without"])
def test_ids_need_no_tokenizer(visit, write, first):
    ids, model = [first, 5, 6, 7, 8], tiny.model()
    page = visit(write([{"input_ids": ids, "labels": [-100, 5, -100, 7, 8]}], ppl.Scorer(model)))
    assert passages(page) == [f"⟨{first}⟩⟨5⟩⟨6⟩⟨7⟩⟨8⟩"]
    nll = tiny.plain_nll(model, ids)
    assert [(cell["text"], number(cell["tokens"][0][1])) for cell in cells(page)] == [
        (f"⟨{ids[at]}⟩", bits(nll[at - 1])) for at in (1, 3, 4)
    ]


def test_a_token_of_probability_zero_leaves_the_other_figures(visit, write):
    model, ids = tiny.model(), [9, 5, 6, 7, 8, 10]
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(320).index_fill(0, torch.tensor(7), -math.inf))
    page, nll = visit(write([ids], ppl.Scorer(model))), tiny.plain_nll(model, ids)
    assert numbers(page, "#surprises dd") == [math.inf, close(nll[nll.isfinite()].mean().exp())]
    assert rows(page, "#surprises")[0][1:3] == ["∞", "0%"]
    assert sum(number(row[1]) for row in rows(page, "#context")) == 4
    page = visit(write([[9, 7]], ppl.Scorer(model)))
    assert (card(page, "perplexity"), rows(page, "#context")) == (math.inf, [])


def test_a_large_corpus_shows_its_most_telling_passages(visit, write):
    texts = [tiny.prose(25, seed) for seed in range(520)]
    assert sum(len(text.encode()) for text in texts) > 1 << 16
    model, tokenizer = tiny.model(context=512), tiny.tokenizer()
    nll = [tiny.plain_nll(model, ids) for ids in tokenizer(texts)["input_ids"]]
    costly = sorted(range(len(texts)), key=lambda at: -nll[at].mean())[:4]
    easy = sorted(range(len(texts)), key=lambda at: nll[at].mean())[:4]
    page = visit(write(texts))
    assert passages(page) == [texts[at] for at in costly + easy]
    assert numbers(page, ".where b") == [bits(nll[at].mean()) for at in costly + easy]
    descending = torch.cat(nll).sort(descending=True).values
    assert numbers(page, "#surprises dd") == [close(descending[k:].mean().exp()) for k in (0, 1, 10, 100)]


def test_the_page_and_its_tips_fit_a_phone(visit, write):
    page = visit(write(f"{TEXT} {'x' * 200} {SPLIT[3]}"), width=340)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    overhangs = page.locator(".passage [tabindex]").evaluate_all(
        """cells => cells.map(cell => {
            cell.focus();
            const [tip, table] = ["#tip", "#tip table"].map(s => document.querySelector(s).getBoundingClientRect());
            const overhangs = [tip.right - innerWidth, tip.bottom - innerHeight, table.right - tip.right];
            return Math.max(-tip.left, -tip.top, ...overhangs);
        })"""
    )
    assert max(overhangs) < 0


def _linear(rgb):
    return np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)


def _lab(rgb):
    """CIE L*a*b*, in which a distance of about 2.3 is just noticeable."""
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    x, y, z = np.cbrt(to_xyz @ _linear(rgb) / to_xyz.sum(1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.fixture(scope="module")
def both_pages(path):
    pair = path.with_name("pair.html")
    ppl.compare(tiny.model(0), tiny.model(1), TEXT, tokenizer=tiny.tokenizer(), html=pair)
    return path, pair


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_colour_blind_readers_can_tell_all_shades_apart(visit, both_pages, theme):
    for page in map(visit, both_pages):
        page.emulate_media(color_scheme=theme)
        devtools, swatches = page.context.new_cdp_session(page), page.locator(".swatches")
        lefts = swatches.evaluate(
            "row => [...row.children].map(swatch => swatch.offsetLeft - row.offsetLeft)"
        )
        assert len(lefts) >= 6
        for vision in ("none", "protanopia", "deuteranopia", "tritanopia"):
            devtools.send("Emulation.setEmulatedVisionDeficiency", {"type": vision})
            pixels = imread(io.BytesIO(swatches.screenshot()))
            seen = [_lab(pixels[4, left + 3, :3]) for left in lefts]
            assert min(np.linalg.norm(one - other) for one, other in combinations(seen, 2)) > 10, vision


def test_both_pages_and_their_tips_can_be_read_at_every_width_and_in_both_themes(check_looks, both_pages):
    for page in map(check_looks, both_pages):
        page.locator("details").evaluate_all("all => all.forEach(it => it.open = true)")
        page.locator("[data-tip]").first.focus()
        assert page.is_visible("#tip")
        assert [find_faults(page, LOOKS[name]) for name in ("dark", "desktop", "phone")] == [[], [], []]
