"""The leaderboard's page, in a browser."""

import json
import math
from itertools import combinations

import pytest
import torch

import ppl
from ppl.analysis.leaderboard_rows import find_last_step
from ppl.report.html import charts, leaderboard
from tests import tiny
from tests.analysis.reference import TEXTS, noisy, plain
from tests.report.reading import HOSTILE, HOSTILE_SHOWN, close, number, rows

TOKENIZER = tiny.tokenizer()
IDS = TOKENIZER(TEXTS).input_ids
STEPS = {"ft/checkpoint-1000": 0.05, "ft/checkpoint-200": 0.3, "ft/checkpoint-400": 0.15}
# By name: the noise and the dtype.
QUANTIZED = {
    "q-full": (0.001, torch.float32),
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
    options = {"html": folder / "sizes.html", "noise_floor": True, "by_position": True}
    with pytest.warns(ppl.PplWarning, match="left unranked") as caught:
        ppl.leaderboard(models | {"<i>gone": "./gone"}, TEXTS, out=folder, **options)
    assert not [each for each in caught if "Glyph" in str(each.message)]
    checkpoints = {"base": models["base"]} | {name: noisy(noise) for name, noise in STEPS.items()}
    rows = [{"text": text, "lang": ("en", HOSTILE)[at % 2]} for at, text in enumerate(TEXTS)]
    (folder / "rows.json").write_text(json.dumps(rows))
    source = ppl.read(folder / "rows.json", group_by="lang")
    ppl.leaderboard(checkpoints, source, tokenizer=TOKENIZER, html=folder / "steps.html", kl=False)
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
    expected = plain(tiny.model(), noisy(0.001), IDS)
    ranking = {row[1]: row for row in rows(page, "#table-1")}
    assert ranking.keys() == {
        "base (base)",
        "base in bfloat16 (noise floor)",
        "q-full",
        "$x_1$ <b>世界",
        HOSTILE_SHOWN,
        "<i>gone",
    }
    assert number(ranking["q-full"][5]) == close(expected.nll.mean().exp())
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
    assert "$x_1$ <b>世界" in page.locator("#by-size text").all_text_contents()
    across, up = zip(*sorted(markers(page, "by-size"), key=lambda place: place[1]), strict=True)
    kls = [
        plain(tiny.model(), noisy(noise).to(dtype).float(), IDS).kl.mean()
        for noise, dtype in QUANTIZED.values()
    ]
    assert_to_scale(up, list(map(math.log, kls)))
    assert across[0] > across[1] == across[2]


def test_words_and_charts_give_the_smallest_model_near_the_base_and_the_tied_pairs(pages, visit):
    page = visit(pages / "sizes.html")
    changes = {}
    for name, (noise, dtype) in QUANTIZED.items():
        found = plain(tiny.model(), noisy(noise).to(dtype).float(), IDS)
        changes[name] = float((found.nll - found.base_nll).mean().exp())
    # The models in 16 bits are the smaller ones.
    near = [name for name in reversed(QUANTIZED) if changes[name] <= 1.02]
    verdict = page.text_content("#verdict")
    assert f"within 2% of the base's perplexity is {near[0]}," in verdict
    labels = page.locator("#perplexity-by-size text").all_text_contents()
    assert ({"base", "q-full"} <= set(labels), len(markers(page, "perplexity-by-size"))) == (True, 4)
    names = [row[1].removesuffix(" (base)") for row in rows(page, "#table-1") if row[0].isdigit()]
    grid = [row[1:] for row in rows(page, "#ties")]
    marked = [(names[i], names[j]) for i in range(4) for j in range(i + 1, 4) if grid[i][j] == "≈"]
    assert {"base", "q-full"} in map(set, marked)
    assert f"told apart: {'; '.join(map(' and '.join, marked))}. Every other pair can." in verdict


def test_the_labels_of_close_points_keep_a_gap():
    places = {
        "mlx-4bit": (72, 44),
        "Q4_0": (87, 25),
        "GPTQ-4bit": (109, 32),
        "Q6_K": (132, 0.6),
        "base": (257, 0),
    }
    points = [(leaderboard._Point(x, y, (0.8 * y, 1.2 * y)), name) for name, (x, y) in places.items()]
    with charts.open_axes("labels", (4.4, 3.6)) as axes:
        for point, _ in points:
            leaderboard._plot(axes, [point], color="black")
        axes.margins(0.12)
        leaderboard._set_up_change(axes, [y for _, y in places.values()])
        leaderboard._label_points(axes, points)
        boxes = [text.get_window_extent().padded(4, 0) for text in axes.texts if text.get_text()]
    assert (len(boxes), any(first.overlaps(second) for first, second in combinations(boxes, 2))) == (5, False)


def test_each_model_has_a_curve_of_kl_by_confidence_and_by_context(pages, visit):
    page = visit(pages / "sizes.html")
    for plot in ("kl-by-confidence", "kl-by-position"):
        assert {"q-full", "noise floor"} <= set(page.locator(f"#{plot} text").all_text_contents())


def test_a_comparisons_page_draws_kl_by_confidence_and_by_context(tmp_path, check_looks):
    ppl.compare(tiny.model(), noisy(0.1), IDS[:40], html=tmp_path / "page.html", by_position=True)
    page, expected = check_looks(tmp_path / "page.html"), plain(tiny.model(), noisy(0.1), IDS[:40])
    contexts = torch.tensor([position for _, position in expected.places])
    means = [float(expected.kl[contexts == context].mean()) for context in (1, 2)]
    assert [number(row[2]) for row in rows(page, "#kl-by-position")[:2]] == list(map(close, means))
    assert len(markers(page, "kl-by-position")) == len(rows(page, "#kl-by-position"))
    surprised = expected.kl[expected.base_nll > math.log(100)]
    assert number(rows(page, "#kl-by-confidence")[0][2]) == close(surprised.mean())


def test_checkpoints_are_plotted_by_perplexity_and_step_in_all_and_in_each_group(pages, visit):
    page = visit(pages / "steps.html")
    assert page.locator("figure").count() == 3
    assert page.text_content("#field-1-group-2 h3") == "en"
    models = [noisy(STEPS[f"ft/checkpoint-{step}"]) for step in (200, 400, 1000)]
    for plot, ids in (("by-step", IDS), ("field-1-group-2", IDS[::2])):
        across, up = zip(*markers(page, plot), strict=True)
        assert_to_scale(across, [200, 400, 1000])
        assert_to_scale(up, [float(plain(model, model, ids).nll.mean().exp()) for model in models])


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("org/model@step1000", "1000"),
        ("step1000-sft/checkpoint-200", "200"),
        ("run/iter_0500/writer", "0500"),
        ("org/Jupiter-7B", None),
        ("org/model@step1000-tokens4B", "1000"),
        ("checkpoint-500.gguf", "500"),
        ("checkpoint-500/ckpt-16bit.gguf", "500"),
        ("ckpt-4-bit", None),
        ("checkpoint-1.5B", None),
    ],
)
def test_a_names_step_is_its_last_and_no_part_of_another_word(name, step):
    found = find_last_step(name)
    assert (found and found[1]) == step


@pytest.mark.parametrize("name", ["sizes.html", "steps.html"])
def test_the_page_can_be_read_at_every_width_and_in_both_themes(pages, check_looks, name):
    check_looks(pages / name)
