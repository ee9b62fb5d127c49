"""The page on a phone and on paper."""

import pytest

import ppl
from tests import tiny
from tests.report.reading import SPLIT


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("page") / "pair.html", tiny.tokenizer(300)
    tokenizer.add_tokens(["W" * 40])
    texts = [tiny.prose(150, seed) for seed in range(3)] + [f"a{'W' * 80} {SPLIT[3] * 2}"]
    ppl.compare(tiny.model(0), tiny.model(1), texts, tokenizer=tokenizer, stride=64, html=path)
    return path


def test_on_a_phone_a_focused_token_is_never_covered_and_its_tip_fits(visit, path):
    page = visit(path, width=320)
    page.set_viewport_size({"width": 320, "height": 560})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    # Backwards, since that is how a token comes to lie under what stands above it.
    faults = page.locator("#text [tabindex]").evaluate_all(
        """cells => cells.reverse().filter((_, at) => at < 8 || at % 9 === 0).filter(cell => {
            cell.focus();
            const box = cell.getClientRects()[0], tip = document.querySelector("#tip");
            const edges = tip.getBoundingClientRect();
            const onTop = document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2);
            const fits = edges.left >= 0 && edges.top >= 0 && edges.right <= innerWidth && edges.bottom <= innerHeight;
            return !onTop?.closest(".passage") || tip.hidden || !fits || tip.scrollWidth > tip.clientWidth;
        }).map(cell => cell.textContent)"""
    )
    assert faults == []


def test_print_has_all_the_text_no_tooltip_and_no_chart_cut_in_two(visit, path):
    page = visit(path, width=700)
    page.keyboard.press("Tab")
    assert page.is_visible("#tip")
    page.emulate_media(media="print")
    assert not page.is_visible("#tip")
    assert page.locator(".passages").evaluate("it => it.scrollHeight <= it.clientHeight + 1")
    # The browser breaks columns as it does sheets, and a script can see where.
    for height in (500, 620, 740, 1000):
        page.add_style_tag(content=f"main {{ height: {height}px; columns: 700px; column-fill: auto; }}")
        pieces = page.locator("main :is(figure, tbody tr, .card):visible").evaluate_all(
            "all => all.map(it => it.getClientRects().length)"
        )
        assert page.locator("#signature").bounding_box()["x"] > 3 * 700
        assert set(pieces) == {1}
