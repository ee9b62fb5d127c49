import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ppl.scoring.batching import BatchBudget


@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=40),
    budget=st.integers(1, 2000),
    switches=st.lists(st.integers(1, 300), max_size=2),
)
def test_a_batch_keeps_to_its_budget_and_to_one_side_of_each_switch(lengths, budget, switches):
    lengths = np.sort(lengths)[::-1]
    batch = lengths[: BatchBudget(budget).take(lengths, 32, switches)]
    assert len(batch) == 1 or 0 < len(batch) * batch.max() <= budget
    assert all(batch.max() <= switch or batch.min() > switch for switch in switches)


@given(length=st.integers(1, 300), count=st.integers(1, 50))
def test_inputs_of_one_length_fill_the_budget(length, count):
    assert BatchBudget(length * count).take(np.full(60, length), 32) == count
