"""The leaderboard's page, in a browser."""

import math

import pytest
import torch

import ppl
from ppl.report.html.charts import find_last_step
from tests import tiny
from tests.analysis.reference import TEXTS, noisy, plain
from tests.report.reading import HOSTILE, HOSTILE_SHOWN, close, number, rows

TOKENIZER = tiny.tokenizer()
IDS = TOKENIZER(TEXTS).input_ids
STEPS = {"ft/checkpoint-1000": 0.05, "ft/checkpoint-200": 0.3, "ft/checkpoint-400": 0.15}
# By name: the noise and the dtype.
QUANTIZED = {
    "q-full": (0.01, torch.float32),
    "$x_1$ <b>世界": (0.1, torch.float16),
    HOSTILE: (0.3, torch.float16),
}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    models = {"base": tiny.save(folder / "model")}
    for at, (name, (noise, dtype)) in enumerate(QUANTIZED.items()):
        models[name] = folder / str(at)
        noisy(noise).to(dtype).save_pretrained(models[name])
        TOKENIZER.save_pretrained(models[name])
    with pytest.warns(ppl.PplWarning, match="left unranked") as caught:
        ppl.leaderboard(models | {"<i>gone": "./gone"}, TEXTS, out=folder, html=folder / "sizes.html")
    assert not [each for each in caught if "Glyph" in str(each.message)]
    checkpoints = {"base": models["base"]} | {name: noisy(noise) for name, noise in STEPS.items()}
    ppl.leaderboard(checkpoints, IDS, tokenizer=TOKENIZER, html=folder / "steps.html")
    return folder


def markers(page, plot):
    """The centres of a plot's points, in the order in which they were drawn."""
    return page.locator(f"#{plot} g[clip-path] use").evaluate_all(
        "marks => marks.map(mark => [mark.x.baseVal.value, -mark.y.baseVal.value])"
    )


def assert_to_scale(places, values):
    (first, second, third), (one, two, three) = places, values
    assert (second - first) / (third - first) == pytest.approx((two - one) / (three - one), abs=0.01)


def test_the_tables_have_the_figures_and_names_stay_text(pages, visit):
    page = visit(pages / "sizes.html")
    expected = plain(tiny.model(), noisy(0.01), IDS)
    ranking = {row[1]: row for row in rows(page, "#table-1")}
    assert ranking.keys() == {"base (base)", "q-full", "$x_1$ <b>世界", HOSTILE_SHOWN, "<i>gone"}
    assert number(ranking["q-full"][4]) == close(expected.nll.mean().exp())
    assert ranking["<i>gone"][0] == "failed"
    assert "<i>gone failed: Cannot load" in page.text_content("#table-1")
    (row,) = (row for row in rows(page, "#table-2") if row[0] == "q-full")
    assert (number(row[1]), number(row[7])) == (
        close(expected.kl.mean()),
        close(100 * expected.agrees.double().mean()),
    )
    assert page.locator("main :is(b, i, img, script)").count() == 0


def test_quantized_models_are_plotted_by_kl_and_size(pages, visit):
    page = visit(pages / "sizes.html")
    assert page.locator("figure").count() == 1
    assert "$x_1$ <b>世界" in page.locator("#by-size text").all_text_contents()
    across, up = zip(*sorted(markers(page, "by-size"), key=lambda place: place[1]), strict=True)
    kls = [
        plain(tiny.model(), noisy(noise).to(dtype).float(), IDS).kl.mean()
        for noise, dtype in QUANTIZED.values()
    ]
    assert_to_scale(up, list(map(math.log, kls)))
    assert across[0] > across[1] == across[2]


def test_checkpoints_are_plotted_by_perplexity_and_step(pages, visit):
    page = visit(pages / "steps.html")
    assert page.locator("figure").count() == 1
    across, up = zip(*markers(page, "by-step"), strict=True)
    assert_to_scale(across, [200, 400, 1000])
    models = (noisy(STEPS[f"ft/checkpoint-{step}"]) for step in (200, 400, 1000))
    assert_to_scale(up, [float(plain(model, model, IDS).nll.mean().exp()) for model in models])


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("org/model@step1000", "1000"),
        ("step1000-sft/checkpoint-200", "200"),
        ("run/iter_0500/writer", "0500"),
        ("org/Jupiter-7B", None),
    ],
)
def test_a_names_step_is_its_last_and_no_part_of_another_word(name, step):
    found = find_last_step(name)
    assert (found and found[1]) == step


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("screen", 1100), ("print", 720)])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(pages, visit, media, width):
    page = visit(pages / "sizes.html", width)
    page.emulate_media(media=media)
    assert not page.locator("html, .ranking").evaluate_all(
        "all => all.some(it => it.scrollWidth > it.clientWidth)"
    )
