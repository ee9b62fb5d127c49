"""A group's result is that of scoring it alone, and the bins by position add up the tokens' own figures."""

import json
import random
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import ppl
from ppl.cli import app
from tests import tiny
from tests.analysis.outcomes import assert_same
from tests.chats import assistant, scorer_with, user

pytestmark = pytest.mark.filterwarnings("ignore:The loss is above")
WORDS = ["the", "river", "stone", "é", "runs", "over", "a", "old"]
SCORER = ppl.Scorer(tiny.model(width=8), tiny.tokenizer())
FIELDS = ["source", "meta.lang"]


def made_rows():
    """Wiki has blocks enough for an interval, chat has only documents enough, and note has neither."""
    generator = random.Random(0)
    kinds = [("wiki", 120)] * 40 + [("chat", 4)] * 40 + [("note", 9)] * 3 + [("wiki", 0), (None, 5)]
    return [
        {
            "text": " ".join(generator.choices(WORDS, k=words)),
            "source": source,
            "meta": {"lang": generator.choice(["en", "fr"])},
        }
        for source, words in generator.sample(kinds, len(kinds))
    ]


ROWS = made_rows()


def saved(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts_of(field, value):
    values = [row["source"] or "(none)" if field == "source" else row["meta"]["lang"] for row in ROWS]
    return [row["text"] for row, own in zip(ROWS, values, strict=True) if own == value]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("groups") / "rows.jsonl")


@pytest.fixture(scope="module")
def whole(path):
    return SCORER.score(ppl.read(path, group_by=FIELDS), by_position=True)


def test_each_group_has_the_result_of_scoring_it_alone(whole):
    assert {field: list(groups) for field, groups in whole.groups.items()} == {
        "source": ["(none)", "chat", "note", "wiki"],
        "meta.lang": ["en", "fr"],
    }
    assert [group.interval is None for group in whole.groups["source"].values()] == [True, False, True, False]
    for field, groups in whole.groups.items():
        alone = [SCORER.score(texts_of(field, value)) for value in groups]
        for found, expected in zip(groups.values(), alone, strict=True):
            assert_same(found, expected)
        means = {
            name: np.mean([getattr(it, name) for it in alone]) for name in ("perplexity", "bits_per_byte")
        }
        assert whole.macro_average[field] == pytest.approx(means, rel=1e-4)
    assert ppl.Result.from_dict(json.loads(json.dumps(whole.to_dict()))) == whole


def test_a_group_of_chats_has_its_own_unscored_tokens_and_cut_documents(tmp_path):
    rows = [{"messages": [user("Q" * size), assistant("A" * 9)], "n": size} for size in (3, 90, 3)]
    scorer = scorer_with(window=64)
    with pytest.warns(ppl.PplWarning, match="did not fit"):
        groups = scorer.score(ppl.read(saved(tmp_path / "a.jsonl", rows), chat=True, group_by="n")).groups
    with pytest.warns(ppl.PplWarning, match="did not fit"):
        assert_same(groups["n"]["90"], scorer.score(rows[1:2]))
    assert_same(groups["n"]["3"], scorer.score(rows[::2]))


def test_each_group_of_a_comparison_is_compared_as_if_alone(path):
    models, tokenizer = (SCORER.engine.module, tiny.model(width=16)), tiny.tokenizer()
    found = ppl.compare(*models, ppl.read(path, group_by="source"), tokenizer=tokenizer)
    for value in ("wiki", "chat"):
        alone = ppl.compare(*models, texts_of("source", value), tokenizer=tokenizer)
        figures = {name: getattr(alone, name) for name in ("ratio_interval", "kl", "top1_agreement")}
        assert_same(found.groups["source"][value], ppl.Comparison(alone.base, alone.other, **figures))
    assert ppl.Comparison.from_dict(json.loads(json.dumps(found.to_dict()))) == found


def test_the_bins_add_up_the_loss_of_the_tokens_with_that_context():
    sequences = [np.random.default_rng(size).integers(300, size=size).tolist() for size in (2, 23, 58)]
    losses = [tiny.plain_nll(SCORER.engine.module, ids) for ids in sequences]
    bins = SCORER.score(sequences, by_position=True).by_position
    assert [bin.last_context for bin in bins] == [
        *range(1, 9),
        10,
        12,
        14,
        16,
        20,
        24,
        28,
        32,
        40,
        48,
        56,
        57,
    ]
    assert [bin.context for bin in bins] == [1] + [bin.last_context + 1 for bin in bins[:-1]]
    for bin in bins:
        own = np.concatenate([nll[bin.context - 1 : bin.last_context] for nll in losses])
        assert (bin.tokens, bin.nll) == (len(own), pytest.approx(own.sum(), rel=1e-4))


def test_groups_are_the_same_in_every_format_and_a_file_is_a_group(tmp_path):
    rows = [{"text": "the river", "meta": meta} for meta in ({"on": True}, {"on": None}, None)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text('text,Meta\nthe river,"{""on"": true}"\nthe river,{}\nthe river,\n')
    saved(tmp_path / "c.jsonl", [*rows[:2], {"text": "the river"}])
    groups = SCORER.score(ppl.read(tmp_path, group_by=["meta.on", "file"])).groups
    assert {value: group.documents for value, group in groups["meta.on"].items()} == {"(none)": 6, "true": 3}
    assert list(groups["file"]) == sorted(map(str, tmp_path.iterdir()))


def test_what_cannot_be_grouped_is_refused(tmp_path, path):
    with pytest.raises(ppl.PplError, match=r'No row has a value in "meta\.language"'):
        ppl.read(path, group_by="meta.language")
    with pytest.raises(ppl.PplError, match="makes one document of all rows"):
        SCORER.score(ppl.read(path, group_by="source", join=True))
    many = saved(tmp_path / "many.jsonl", [{"text": "", "url": number} for number in range(10_001)])
    list(SCORER.run.corpus(ppl.read(many, group_by="url", limit=10_000)).chunks())
    with pytest.raises(ppl.PplError, match='"url" has more than 10,000 values'):
        list(SCORER.run.corpus(ppl.read(many, group_by="url")).chunks())


def interrupted(source, folder, **keywords):
    def rows():
        yield from islice(source.rows(), 75)
        raise ppl.PplError("Stopped")

    with pytest.raises(ppl.PplError, match="Stopped"):
        SCORER.score(replace(source, rows=rows), out=folder, **keywords)
    assert list(folder.glob("parts/*/0-*"))


@pytest.mark.parametrize("began_with", [None, "file", FIELDS])
def test_a_resumed_run_has_the_breakdowns_of_its_last_call(tmp_path, path, whole, began_with):
    interrupted(ppl.read(path, group_by=began_with), tmp_path)
    assert_same(SCORER.score(ppl.read(path, group_by=FIELDS), out=tmp_path, by_position=True), whole)
    documents = pq.read_table(tmp_path / "documents.parquet").to_pylist()
    assert [(each["file"], each["line"], each["groups"]) for each in documents] == [
        (str(path), line, {"source": row["source"] or "(none)", "meta.lang": row["meta"]["lang"]})
        for line, row in enumerate(ROWS, 1)
    ]
    # A document's first token is not scored. In this tokenizer, a token's name has a character for each byte.
    firsts = (tiny.tokenizer().tokenize(row["text"])[:1] for row in ROWS[:9])
    assert [each["bytes"] for each in documents[:9]] == [
        len(row["text"].encode()) - len("".join(first)) for row, first in zip(ROWS, firsts, strict=False)
    ]


def test_a_complete_folder_gives_its_breakdowns_back_and_scores_again_for_new_ones(tmp_path, path, whole):
    interrupted(ppl.read(path), tmp_path / "plain", by_position=True)
    plain = SCORER.score(ppl.read(path), out=tmp_path / "plain")
    assert_same(plain, replace(whole, groups=None, by_position=None))
    assert_same(
        SCORER.score(ppl.read(path, group_by=FIELDS), out=tmp_path / "plain", by_position=True), whole
    )
    first = SCORER.score(ppl.read(path, group_by="source"), out=tmp_path / "grouped")
    with SCORER.engine.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: None if inputs[0].numel() < 200 else pytest.fail("Scored again")
    ):
        assert SCORER.score(ppl.read(path, group_by="source"), out=tmp_path / "grouped") == first
    moved = saved(tmp_path / "moved.jsonl", [ROWS[0] | {"source": "new"}, *ROWS[1:]])
    with pytest.raises(ppl.PplError, match='other values in "source"'):
        SCORER.score(ppl.read(moved, group_by="source"), out=tmp_path / "grouped")


def test_a_folder_that_is_named_like_a_file_is_refused(tmp_path):
    with pytest.raises(ppl.PplError, match=r'scores\.jsonl" looks like a file'):
        SCORER.score("the river", out=tmp_path / "scores.jsonl")


def test_the_command_prints_both_tables_and_a_name_stays_text(tmp_path):
    SCORER.engine.module.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows = [{"text": "the river runs", "kind": kind} for kind in ("[red]\x1b[2J\n", "plain")]
    alone, model = SCORER.score(rows[0]["text"]), str(tmp_path / "model")
    flags = [
        str(saved(tmp_path / "a.jsonl", rows)),
        "--group-by",
        "kind",
        "--group-by",
        "file",
        "--by-position",
    ]
    lines = [line.split() for line in CliRunner().invoke(app, ["score", model, *flags]).stdout.splitlines()]
    (shown,) = (line for line in lines if line[:1] == [r"[red]\x1b[2J\n"])
    assert [float(cell) for cell in shown[1:4]] == pytest.approx(
        [1, alone.tokens, alone.perplexity], rel=1e-4
    )
    positions = lines[[line[:1] for line in lines].index(["Context"]) + 1 :]
    assert sum(int(line[-3]) for line in positions) == 2 * alone.tokens
    compared = CliRunner().invoke(app, ["compare", model, model, *flags]).stdout.splitlines()
    assert next(line for line in compared if line.startswith("plain")).split()[4] == "1.0000"
