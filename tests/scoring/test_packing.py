"""Packed rows hold each distinct beginning once, and let a token see exactly its own window."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ppl.model.batches import pack
from ppl.scoring.packing import cut_into_rows
from ppl.scoring.prefixes import SortedInputs

WINDOWS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=6), min_size=1, max_size=12)


def beginnings(windows):
    return {tuple(ids[:stop]) for ids in windows for stop in range(1, len(ids) + 1)}


def as_array(windows):
    return np.array([ids + ids[-1:] * (6 - len(ids)) for ids in windows])


@given(WINDOWS, st.integers(1, 5))
def test_in_any_order_each_token_sees_its_windows_earlier_tokens_and_no_others(windows, per_row):
    rows = np.arange(len(windows)) // per_row
    packed = pack(as_array(windows), np.array([len(ids) for ids in windows]), rows)
    for ids, row, places in zip(windows, rows, packed.places, strict=True):
        for depth, place in enumerate(places[: len(ids)]):
            seen = [at for at in range(place + 1) if place < packed.ends[row, at]]
            assert packed.ids[row, seen].tolist() == ids[: depth + 1]
            assert packed.depths[row, seen].tolist() == list(range(depth + 1))


@given(WINDOWS, st.integers(1, 3), st.integers(6, 30))
def test_the_planned_rows_are_as_wide_as_their_distinct_beginnings(windows, step, widest):
    sources = {np.array(ids, np.int32).tobytes(): number for number, ids in enumerate(windows)}
    inputs = SortedInputs.of(sources).among(list(sources.values())[::step])
    chosen = [windows[number] for number in inputs.windows]
    lengths = np.array([len(ids) for ids in chosen])
    rows = cut_into_rows(lengths, inputs.shared, np.full(len(lengths), 0.25), widest, row_cost=0)
    assert [at for first, stop, _ in rows for at in range(first, stop)] == list(range(len(chosen)))
    for first, stop, width in rows:
        assert stop - first <= 4
        packed = pack(as_array(chosen[first:stop]), lengths[first:stop], np.zeros(stop - first, int))
        assert width == len(beginnings(chosen[first:stop])) == packed.ids.size <= widest
