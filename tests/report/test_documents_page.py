"""What the page says of a corpus's documents and windows, in a browser."""

import json

import pytest
import torch

import ppl
from tests import tiny
from tests.report.reading import bits, cells, close, entered, followed, number, passages, rows, said

MODEL, OTHER, TOKENIZER = tiny.model(context=512), tiny.model(1, context=512), tiny.tokenizer()


@pytest.fixture
def page_of(visit, tmp_path):
    def opened(texts, visit=visit, **options):
        ppl.perplexity(MODEL, texts, tokenizer=TOKENIZER, html=tmp_path / "page.html", **options)
        return visit(tmp_path / "page.html")

    return opened


@pytest.mark.parametrize(("count", "listed"), [(5, (3, 2)), (30, (10, 10))], ids=["whole", "large"])
def test_the_costliest_and_easiest_documents_lead_to_their_text(
    check_looks, tmp_path, monkeypatch, count, listed
):
    monkeypatch.setattr("ppl.report.html.documents.WHOLE_BYTES", 2000)
    # Short junk: a token, and the one that the model least expects after it.
    junk = [[first, int(tiny.plain_logprobs(MODEL, [first, 0])[0].argmin())] for first in (70, 71)]
    ids = [[], *junk, *(TOKENIZER.encode(tiny.prose(25, seed)) for seed in range(count - 2))]
    nll = {at: tiny.plain_nll(MODEL, own) for at, own in enumerate(ids) if own}
    descending = sorted(nll, key=lambda at: -nll[at].mean())
    assert set(descending[:2]) == {1, 2}
    ppl.perplexity(MODEL, ids, tokenizer=TOKENIZER, html=tmp_path / "page.html")
    page = check_looks(tmp_path / "page.html")
    assert ("too long to show whole" in page.text_content("#text")) == (count > 5)
    worst = said(page, "#worst-document dd").split()
    assert (int(worst[1]), number(worst[6])) == (descending[0], close(nll[descending[0]].mean().exp()))
    for table, expected in {
        "#costliest": descending[: listed[0]],
        "#costliest-long": descending[10:12],
        "#easiest": descending[::-1][: listed[1]],
    }.items():
        assert [
            (int(name.split()[1]), tokens, number(figure)) for name, tokens, figure in rows(page, table)
        ] == [(at, f"{len(nll[at])}{'short' * (at < 3)}", close(nll[at].mean().exp())) for at in expected]
        if expected:
            links = page.locator(f"{table} a")
            assert followed(page, links.first) == TOKENIZER.decode(ids[expected[0]])
            assert entered(page, links.last) == TOKENIZER.decode(ids[expected[-1]])
    page.keyboard.press("ArrowRight")
    assert number(rows(page, "#tip")[-1][1]) in [bits(each) for each in nll[expected[-1]][1:8]]
    page.go_back()
    page.wait_for_selector("#easiest tr:last-child a:focus", timeout=5000)


def test_first_tokens_are_labelled_and_do_not_crowd_out_the_other_surprises(page_of):
    ids = [[first, int(tiny.plain_logprobs(MODEL, [first, 0])[0].argmin()), 5, 6] for first in range(70, 82)]
    nll = torch.stack([tiny.plain_nll(MODEL, own) for own in ids])
    page = page_of(ids)
    for part, own, count in ((".inside", nll[:, 1:], 10), (".at-starts", nll[:, :1], 3)):
        found = rows(page, f"#surprises {part}")
        assert [number(row[1]) for row in found] == [bits(each) for each in own.flatten().topk(count).values]
        assert {"at the document's start" in row[0] for row in found} == {part == ".at-starts"}


def test_a_listed_completion_is_shown_from_where_it_is_scored(page_of):
    prompt = "the cold river " * 2400
    page = page_of([{"prompt": prompt, "completion": text} for text in ("warm stone", "a light")], window=64)
    assert sorted(page.locator("#documents .quote").all_text_contents()) == ["a light", "warm stone"]
    assert followed(page, page.locator("#documents a").first).endswith(("river warm stone", "river a light"))


def test_the_header_says_what_is_not_scored_and_why_there_is_no_interval(page_of):
    page = page_of(["", "the river", None, "a cold stone"])
    extent = page.text_content("header > .note")
    assert "in 2 documents, not counting 2 empty rows. Not scored: 2 tokens, each document's first" in extent
    assert (
        page.text_content("#perplexity .note") == "no interval: it needs about 5 KB of text, or 20 documents"
    )
    page = page_of([{"prompt": "the cold", "completion": " river"}])
    assert "only context, such as a prompt" in page.text_content("header > .note")


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_windows_start_is_marked_and_quoted_without_what_the_model_never_saw(
    page_of, visit, check_looks, as_ids
):
    ids = TOKENIZER.encode("the penguin reads a long text in the cold fridge, and seven quickly. " * 3)
    texts, opener = ([ids], visit) if as_ids else (TOKENIZER.decode(ids), check_looks)
    page = page_of(texts, opener, window=12, stride=12)
    scored = [at for at in range(len(ids)) if at % 12]
    assert len(cells(page)) == len(scored)
    marked = page.locator("#text [tabindex]").evaluate_all(
        "all => all.map(it => 'windowStart' in it.dataset)"
    )
    assert marked == [at > 12 and at % 12 <= 8 for at in scored]
    assert "a window's start" in page.text_content(".legend")
    page.locator("#text [tabindex][data-window-start]").first.focus()
    assert page.text_content("#tip strong").endswith("at a window's start, with 1 token of context")

    surprises = page.locator("#surprises tbody tr").all()
    places = [int(row.locator(".note").text_content().split("token ")[1].split()[0]) for row in surprises]
    assert any(at > 12 and at % 12 <= 8 for at in places)
    for row, at in zip(surprises, places, strict=True):
        seen = ids[at - at % 12 : at]
        before = row.locator(".quote").evaluate("quote => quote.firstChild.textContent")
        assert TOKENIZER.decode(seen).endswith(before.removeprefix("…"))
        assert len(before) > min(len(TOKENIZER.decode(seen)), 40) - 1
        assert number(row.locator("td").nth(1).text_content()) == bits(
            tiny.plain_nll(MODEL, [*seen, ids[at]])[-1]
        )
        assert (f"with {len(seen)} token" in row.text_content()) == (at > 12 and len(seen) <= 8)


def test_passages_are_ranked_without_their_windows_start_and_show_only_what_was_read(page_of, monkeypatch):
    monkeypatch.setattr("ppl.report.html.documents.WHOLE_BYTES", 0)
    ids = TOKENIZER.encode("the penguin reads a long text in the cold fridge, and seven quickly. " * 7)
    windows = [ids[at : at + 40] for at in range(0, len(ids), 40)]
    counted = [tiny.plain_nll(MODEL, window)[8 if at else 0 :] for at, window in enumerate(windows)]
    costliest = sorted(range(len(windows)), key=lambda at: -counted[at].sum() / max(len(counted[at]), 24))[:4]
    shown = passages(page_of(TOKENIZER.decode(ids), window=40, stride=40), "[data-why=costly]")
    for text, at in zip(shown, costliest, strict=True):
        assert text.startswith("…" * (at > 0) + TOKENIZER.decode(windows[at]))


@pytest.fixture
def sources(tmp_path):
    """Two files of rows, and the losses of each source under two models."""
    names = ["<b>wiki", "code", "news"] * 2
    texts = [tiny.prose(10 + 5 * at, at) for at in range(6)]
    lines = [json.dumps({"text": texts[at], "source": names[at], "id": f"row-{at}"}) for at in range(6)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines[:2]))
    (tmp_path / "b.jsonl").write_text("\n\n".join(lines[2:]))
    nll = [[tiny.plain_nll(model, TOKENIZER.encode(text)) for text in texts] for model in (MODEL, OTHER)]
    by_source = {name: [torch.cat(own[at::3]) for own in nll] for at, name in enumerate(names[:3])}
    return ppl.read(tmp_path / "*.jsonl", id_field="id", group_by="source"), by_source


def test_documents_go_by_file_line_and_id_and_groups_have_their_figures(page_of, sources):
    source, nll = sources
    page = page_of(source)
    names = [name.rpartition("/")[2] for name in page.locator("#documents a").all_text_contents()]
    places = [("a", 1), ("a", 2), ("b", 1), ("b", 3), ("b", 5), ("b", 7)]
    assert sorted(names) == [
        f"{file}.jsonl, line {line} (row-{at})" for at, (file, line) in enumerate(places)
    ]
    perplexity = {name: float(own.mean().exp()) for name, (own, _) in nll.items()}
    *groups, average = rows(page, ".groups")
    assert [
        (name, number(count), number(tokens), number(figure)) for name, count, tokens, figure, *_ in groups
    ] == [
        (name, 2, len(nll[name][0]), close(perplexity[name]))
        for name in sorted(nll, key=perplexity.get, reverse=True)
    ]
    assert number(average[3]) == close(sum(perplexity.values()) / 3)
    assert page.locator("#worst-group b").all_text_contents() == [
        pick(nll, key=perplexity.get) for pick in (max, min)
    ]


@pytest.mark.parametrize("is_saved", [False, True], ids=["live", "saved"])
def test_compared_groups_are_listed_by_their_ratio_and_named_in_words(
    check_looks, tmp_path, sources, is_saved
):
    (source, nll), path = sources, tmp_path / "page.html"
    ppl.compare(
        MODEL, OTHER, source, tokenizer=TOKENIZER, out=tmp_path / "run", html=None if is_saved else path
    )
    if is_saved:
        ppl.compare_runs(tmp_path / "run/base", tmp_path / "run/other", html=path)
    page = check_looks(path)
    ratios = {name: float((other - base).mean().exp()) for name, (base, other) in nll.items()}
    descending = sorted(nll, key=ratios.get, reverse=True)
    groups = rows(page, ".groups")[:-1]
    assert [(row[0], number(row[3]), number(row[4]), row[7:]) for row in groups] == [
        (name, close(nll[name][1].mean().exp()), close(ratios[name]), [] if is_saved else ["too little text"])
        for name in descending
    ]
    ends = [descending[0]] * (max(ratios.values()) > 1) + [descending[-1]] * (min(ratios.values()) < 1)
    assert page.locator("#hurt b").all_text_contents() == ends
    gaps = {name: float((other - base).sum()) for name, (base, other) in nll.items()}
    most = max(gaps, key=lambda name: gaps[name] / sum(gaps.values()))
    assert f"By source, the largest part is on “{most}”" in said(page, "#causes")
    assert is_saved or ".jsonl, line " in page.text_content("#top-tokens td .note")
