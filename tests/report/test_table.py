"""The one table printer."""

from ppl.table import Table


def test_columns_fit_their_widest_cell_as_a_terminal_measures_it():
    table = Table([("世界", "1.5", "x"), ("a", "10.25")], ("Name", "Loss", "Note"), "Title")
    assert str(table).splitlines() == ["Title", "Name   Loss  Note", "世界    1.5     x", "a     10.25"]


def test_under_a_layout_a_wide_cell_shifts_only_its_own_row():
    table = Table([("a", "1", "x"), ("longer", "2", "y")], layout=("<3", ">2", "<0"))
    assert str(table).splitlines() == ["a    1 x", "longer  2 y"]
