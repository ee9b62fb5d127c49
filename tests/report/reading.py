"""Read a page as its visitor does, and work out from plain logits what it should say."""

import math
import re
from dataclasses import dataclass

import pytest
import torch

from tests import tiny

LN2 = math.log(2)
HOSTILE = (
    '<script>alert(1)</script> </span></div>"><img src=x onerror=alert(2)> {{ 7*7 }} {% raw %} &amp; '
    "[red]$x_1$ :smile: \x1b[31m\x1b]0;title\x07 \x9b2J \u202eevil \x00"
)
HOSTILE_SHOWN = (
    '<script>alert(1)</script> </span></div>"><img src=x onerror=alert(2)> {{ 7*7 }} {% raw %} &amp; '
    r"[red]$x_1$ :smile: \x1b[31m\x1b]0;title\x07 \x9b2J \u202eevil \x00"
)
# The tiny tokenizer has none of these whole.
SPLIT = ["🦊", "你", "好", "👨\u200d👩\u200d👧", "🇳🇴", "e\u0301"]


@dataclass
class Plain:
    """One model on one window. Row i is of token i + 1."""

    logprobs: torch.Tensor
    nll: torch.Tensor
    rank: torch.Tensor
    choice: torch.Tensor

    @classmethod
    def of(cls, model, ids):
        logprobs = tiny.plain_logprobs(model, ids)
        own = logprobs[torch.arange(len(ids) - 1), ids[1:]]
        return cls(logprobs, -own, (logprobs > own[:, None]).sum(-1), logprobs.argmax(-1))


def number(text):
    if odds := re.fullmatch(r"1 in ([\d.,]+) ?(\w*)", text):
        return 100 / number(odds[1]) / {"": 1, "million": 1e6, "billion": 1e9, "trillion": 1e12}[odds[2]]
    return float(text.replace(",", "").replace("∞", "inf").rstrip("%stndrh"))


def close(value):
    """To the three digits that the page gives at least."""
    return pytest.approx(float(value), rel=6e-3)


def bits(nats):
    return pytest.approx(float(nats) / LN2, abs=6e-3)


def card(page, id):
    return number(page.text_content(f"#{id} .value"))


def numbers(page, selector):
    return [number(text) for text in page.locator(selector).all_text_contents()]


def rows(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )


def cells(page):
    """Each coloured piece of text: its characters, its class, and the rows that it shows when it has the focus."""
    return page.locator("#text [tabindex]").evaluate_all(
        """cells => cells.map(cell => {
            cell.focus();
            const rows = [...document.querySelectorAll("#tip tbody tr")];
            const tokens = rows.map(row => [...row.cells].map(field => field.textContent));
            return {text: cell.textContent, shade: cell.className, tokens};
        })"""
    )


def passages(page, within="#text"):
    return page.locator(f"{within} .passage").all_text_contents()


def followed(page, link):
    """The text that a click on this link brings into view."""
    link.click()
    top, text = page.locator(":target + .passage").evaluate(
        "it => [it.getBoundingClientRect().top, it.textContent]"
    )
    assert 0 < top < page.viewport_size["height"]
    return text


def entered(page, link):
    """The text in which the focus lands, in view and with its tooltip, when Enter is pressed on this link."""
    link.press("Enter")
    assert page.is_visible("#tip")
    return page.evaluate("document.activeElement.closest('.passage').textContent")


def said(page, selector):
    return " ".join(page.text_content(selector).split())
