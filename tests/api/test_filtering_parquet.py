"""A filtered Parquet file reads in pyarrow, pandas and DuckDB as the kept rows of its input do."""

import datetime
import tempfile
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import ppl
from ppl.inputs.copying import parquet
from tests import tiny

TEXTS = [tiny.prose(4 + seed % 5, seed) for seed in range(12)]
ROWS = len(TEXTS)
RANKS = np.argsort(
    np.argsort([float(tiny.plain_nll(tiny.model(), ids).mean()) for ids in tiny.tokenizer()(TEXTS).input_ids])
)
KEPT = RANKS < ROWS / 2


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It filters any files that hold these texts, whatever their other columns."""
    folder = tmp_path_factory.mktemp("parquet")
    pq.write_table(pa.table({"text": TEXTS}), folder / "texts.parquet")
    ppl.Scorer(tiny.model(), tiny.tokenizer()).score(ppl.read(folder / "texts.parquet"), out=folder / "run")
    return folder / "run"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "a.parquet"


def filtered(run, source, keep=":50"):
    ppl.filter_rows(run, source, out=source.parent / "kept", keep=keep)
    return source.parent / "kept" / source.name


def in_duckdb(path, where="true"):
    """The columns' types, and the rows as text, which Python's own types would round."""
    types = [row[:2] for row in duckdb.sql(f"DESCRIBE FROM '{path}'").fetchall()]
    return types, duckdb.sql(f"SELECT COLUMNS(*)::VARCHAR FROM '{path}' WHERE {where}").fetchall()


def cells(table):
    """As text, in which NaN equals itself and 0.0 differs from -0.0."""
    return [[repr(cell) for cell in column] for column in table.columns]


def assert_gives_back(source, copy, kept=KEPT):
    numbers = np.flatnonzero(kept)
    before, after = pq.ParquetFile(source), pq.ParquetFile(copy)
    assert after.schema.equals(before.schema)
    assert after.metadata.metadata == before.metadata.metadata
    whole, part = pq.read_table(source), pq.read_table(copy)
    assert part.schema.equals(whole.schema, check_metadata=True)
    assert cells(part) == [[column[at] for at in numbers] for column in cells(whole)]

    whole, part = (pd.read_parquet(path, dtype_backend="pyarrow") for path in (source, copy))
    assert part.dtypes.equals(whole.dtypes)
    whole, part = (pa.table({name: pa.array(each[name]) for name in each}) for each in (whole, part))
    assert cells(part) == [[column[at] for at in numbers] for column in cells(whole)]

    types, rows = in_duckdb(source)
    assert in_duckdb(copy) == (types, [rows[at] for at in numbers])
    assert [row.content for row in ppl.read(copy).rows()] == [TEXTS[at] for at in numbers]


def whole_numbers(type):
    limits = np.iinfo(type.to_pandas_dtype())
    return st.integers(int(limits.min), int(limits.max))


INTEGERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()]
MOMENTS = st.datetimes(datetime.datetime(1, 1, 2), datetime.datetime(9999, 12, 31))
LEAVES = [
    *((type, whole_numbers(type)) for type in INTEGERS),
    (pa.null(), st.none()),
    (pa.bool_(), st.booleans()),
    (pa.float16(), st.floats(width=16)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    *((type, st.text(max_size=5)) for type in (pa.string(), pa.large_string())),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from("zebra")),
    (pa.binary(), st.binary(max_size=5)),
    (pa.binary(3), st.binary(min_size=3, max_size=3)),
    *(
        (type, st.integers(1 - 10**digits, 10**digits - 1).map(lambda value: Decimal(f"{value}e-2")))
        for type, digits in ((pa.decimal128(5, 2), 5), (pa.decimal128(38, 2), 38), (pa.decimal256(50, 2), 50))
    ),
    (pa.date32(), st.dates()),
    (pa.time32("ms"), st.integers(0, 86_399_999)),
    (pa.time64("us"), st.times()),
    (pa.duration("ns"), st.integers(-(10**18), 10**18)),
    (pa.timestamp("us"), MOMENTS),
    (pa.timestamp("ns", "Asia/Tokyo"), st.integers(-(10**18), 10**18)),
]


def or_null(values):
    return st.none() | values


def nested(inner):
    """Each is a type, with a strategy for its values."""

    def shapes(column):
        type, values = column
        some = st.lists(or_null(values), max_size=3)
        required = pa.field("b.c", pa.int32(), nullable=False, metadata={"PARQUET:field_id": "7"})
        return st.sampled_from(
            [
                (pa.list_(type), some),
                (pa.large_list(type), some),
                (pa.map_(pa.int32(), type), some.map(lambda items: list(enumerate(items)))),
                (pa.struct([("a", type), required]), st.tuples(or_null(values), st.integers(0, 9))),
            ]
        )

    return inner.flatmap(shapes)


@st.composite
def tables(draw):
    columns = {"text": pa.array(TEXTS, draw(st.sampled_from([pa.string(), pa.string_view()])))}
    leaves = st.sampled_from(LEAVES)
    kinds = draw(st.lists(leaves | nested(leaves) | nested(nested(leaves)), min_size=1, max_size=4))
    for at, (type, values) in enumerate(kinds):
        some = draw(st.lists(or_null(values), min_size=2, max_size=5))
        columns[f"column {at}"] = pa.array((some * ROWS)[:ROWS], type)
    return pa.table(columns, metadata=draw(st.sampled_from([None, {"by": "me"}])))


HABITS = st.fixed_dictionaries(
    {
        "compression": st.sampled_from(["none", "snappy", "gzip", "brotli", "lz4", "zstd"]),
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "use_dictionary": st.booleans(),
        "use_deprecated_int96_timestamps": st.booleans(),
        "use_compliant_nested_type": st.booleans(),
        "store_decimal_as_integer": st.booleans(),
        "store_schema": st.booleans(),
        "write_page_index": st.booleans(),
    }
)


@given(
    tables(), HABITS, st.integers(1, ROWS), st.lists(st.integers(0, 100), min_size=2, max_size=2).map(sorted)
)
def test_any_types_from_any_writer_settings_come_back(run, table, habits, group_rows, ends):
    low, high = np.percentile(RANKS, [ends[0] * 0.9, ends[1] * 0.9 + 10])
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "a.parquet")
        with pq.ParquetWriter(source, table.schema, **habits) as writer:
            try:
                writer.write_table(table, group_rows)
            except pa.ArrowIndexError:
                # pyarrow cannot write the empty dictionary that it makes for a struct of nulls.
                reject()
            writer.add_key_value_metadata({"added last": "to the footer"})
        copy = filtered(run, source, f"{ends[0] * 0.9}:{ends[1] * 0.9 + 10}")
        assert_gives_back(source, copy, (low <= RANKS) & (high >= RANKS))
        codecs = [pq.read_metadata(path).row_group(0).column(0).compression for path in (source, copy)]
        assert codecs[0] == codecs[1]


@pytest.mark.parametrize("version", ["V1", "V2"])
def test_the_types_of_duckdb_come_back(run, source, version):
    texts = pa.table({"text": TEXTS, "n": range(ROWS)})  # noqa: F841
    columns = [
        "INTERVAL 1 MONTH * n + INTERVAL 3 SECOND",
        "md5(text)::UUID",
        "json_object('n', n)",
        "TIMETZ '12:00:00+00'",
        "TIMESTAMPTZ '2020-01-01 00:00:00+00'",
        "TIMESTAMP_NS '2020-01-01 00:00:00.123456789'",
        "(n / 7)::DECIMAL(9, 4)",
        "n::HUGEINT",
        "'b'::ENUM('b', 'a')",
        "MAP {text: [{'wait': INTERVAL 1 DAY * n}]}",
        "[n, n]::INTEGER[2]",
        "{'n': n}::VARIANT",
    ]
    select = ", ".join(f"{column} AS c{at}" for at, column in enumerate(columns))
    options = f"PARQUET_VERSION {version}, KV_METADATA {{licence: 'CC0'}}"
    duckdb.sql(f"COPY (SELECT text, {select} FROM texts) TO '{source}' ({options})")
    assert_gives_back(source, filtered(run, source))


def test_int96_keeps_both_its_far_dates_and_its_nanoseconds(run, source):
    far = pa.array([datetime.datetime(9999, 12, 31)] * ROWS, pa.timestamp("us"))
    fine = pa.array([10**18 + 1] * ROWS, pa.timestamp("ns"))
    table = pa.table({"text": TEXTS, "far": far, "fine": fine})
    pq.write_table(table, source, use_deprecated_int96_timestamps=True)
    copy = filtered(run, source)
    assert duckdb.sql(f"SELECT DISTINCT far FROM '{copy}'").fetchall() == [(datetime.datetime(9999, 12, 31),)]
    assert pq.read_table(copy)["fine"].to_pylist() == fine.filter(KEPT).to_pylist()


def test_a_query_that_skips_row_groups_by_their_bounds_misses_no_row(run, source):
    signs = [1 if at % 2 else -1 for at in np.cumsum(KEPT)]
    columns = {"text": TEXTS, "n": signs, "money": [Decimal(sign) for sign in signs]}
    pq.write_table(
        pa.table(columns | {"hash": pa.array([sign % 2**64 for sign in signs], pa.uint64())}), source
    )
    copy = filtered(run, source)
    for name in ("n", "money", "hash"):
        assert len(in_duckdb(copy, f"{name} = 1")[1]) == KEPT.sum() / 2
    bounds = pq.read_metadata(copy).row_group(0).column(1).statistics
    assert (bounds.min, bounds.max) == (-1, 1)


def frame(**columns):
    return pd.DataFrame({"text": TEXTS} | columns)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1000, 1000 + ROWS),
        pd.RangeIndex(3 * ROWS, 0, -3),
        pd.RangeIndex(ROWS, name="text"),
        pd.Index(list("abcdefghijkl"), name="letter"),
        pd.MultiIndex.from_arrays([pd.RangeIndex(ROWS), list("ab") * 6]),
        pd.date_range("2020-01-01", periods=ROWS, tz="Europe/Paris"),
    ],
    ids=lambda index: type(index).__name__,
)
@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
def test_pandas_gets_back_its_index_its_dtypes_and_its_attributes(
    run, source, index, group_bytes, monkeypatch
):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", group_bytes)
    monkeypatch.setattr("ppl.inputs.readers.parquet._BATCH_ROWS", 2)
    whole = frame(
        grade=pd.Categorical(["high", "low"] * 6, ["low", "unused", "high"], ordered=True),
        level=pd.Categorical([3, 1] * 6),
        count=pd.array([2**53 + 1, None] * 6, "Int64"),
        month=pd.period_range("2020-01", periods=ROWS, freq="M"),
        span=pd.interval_range(0, ROWS),
    ).set_axis(index)
    whole.attrs = {"by": "me"}
    whole.to_parquet(source, row_group_size=5)
    found = pd.read_parquet(filtered(run, source))
    pd.testing.assert_frame_equal(found, pd.read_parquet(source)[KEPT], check_freq=False)
    assert found.index.equals(index[KEPT])
    assert found.attrs == whole.attrs


def test_an_index_that_only_counts_the_rows_adds_no_column(run, source):
    frame().to_parquet(source)
    assert_gives_back(source, filtered(run, source))


def test_shards_of_one_frame_all_keep_their_labels(run, tmp_path):
    (tmp_path / "in").mkdir()
    for start in (0, 6):
        frame()[start : start + 6].to_parquet(tmp_path / "in" / f"{start}.parquet")
    ppl.filter_rows(run, tmp_path / "in", out=tmp_path / "kept", keep=":50")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "kept"), frame()[KEPT])


def test_a_range_that_pandas_ignored_does_not_become_the_index(run, source):
    chunks = [pa.Table.from_pandas(frame()[at : at + 6].set_axis(pd.RangeIndex(50, 56))) for at in (0, 6)]
    pq.write_table(pa.concat_tables(chunks), source)
    assert pd.read_parquet(source).index.tolist() == list(range(ROWS))
    assert pd.read_parquet(filtered(run, source)).index.tolist() == list(range(6))


def test_categories_that_were_written_in_chunks_come_back(run, source):
    kinds = [pd.Categorical([f"{at}-0"], [f"{at}-{n}" for n in range(100)]) for at in range(ROWS)]
    chunks = [
        pa.table({"text": [text], "kind": pa.array(kind)}) for text, kind in zip(TEXTS, kinds, strict=True)
    ]
    with pq.ParquetWriter(source, chunks[0].schema) as writer:
        for chunk in chunks:
            writer.write_table(chunk)
    copy = filtered(run, source)
    assert_gives_back(source, copy)
    assert pq.read_table(copy)["kind"].to_pylist() == [f"{at}-0" for at in np.flatnonzero(KEPT)]


def test_categories_that_only_the_metadata_of_pandas_names_keep_their_dictionary(run, source):
    table = pa.Table.from_pandas(frame(grade=pd.Categorical(["high", "low"] * 6, ["low", "unused", "high"])))
    with pq.ParquetWriter(source, table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(table.schema.metadata)
    grades = pq.read_table(filtered(run, source), read_dictionary=["grade"])["grade"]
    assert grades.chunk(0).dictionary.to_pylist() == ["low", "unused", "high"]


def test_damage_in_a_column_that_was_not_scored_is_blamed_on_the_input(run, source):
    table = pa.table({"text": TEXTS, "other": ["a marker"] * ROWS})
    pq.write_table(table, source, compression="none", write_page_checksum=True)
    source.write_bytes(source.read_bytes().replace(b"a marker", b"a market", 1))
    with pytest.raises(ppl.PplError, match=r"a\.parquet cannot be read"):
        filtered(run, source)
    assert not (source.parent / "kept").exists()
