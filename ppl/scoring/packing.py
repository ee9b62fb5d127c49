"""Pack windows that begin alike into one row of a batch, in which each shared token stands once."""

from dataclasses import dataclass

import numpy as np

# Under a mask, attention scores every pair of a row's tokens. This many pairs cost as much as one more token.
PAIRS_PER_TOKEN = 4096
WIDEST_ROW = 1024
# A row costs about this many tokens of padding.
_ROW_PADDING = 16


@dataclass(frozen=True)
class Packed:
    """Rows that each hold a tree of tokens in depth-first order. The first three arrays are (rows, width)."""

    ids: np.ndarray
    # Each token's distance from the start of its windows.
    depths: np.ndarray
    # The place after the last token that descends from it. Those in between attend to it.
    ends: np.ndarray
    # (windows, longest): the place of each window's tokens in its row.
    places: np.ndarray


def pack(inputs: np.ndarray, lengths: np.ndarray, rows: np.ndarray) -> Packed:
    """`inputs` is (windows, longest), and `rows` gives each window's row, in rising order."""
    depth = np.arange(inputs.shape[1])
    is_real = depth < lengths[:, None]
    is_repeat = np.zeros_like(is_real)
    is_repeat[1:] = (inputs[1:] == inputs[:-1]) & is_real[:-1] & (rows[1:] == rows[:-1])[:, None]
    is_new = is_real & ~np.logical_and.accumulate(is_repeat, 1)
    # Number the new tokens through all rows. A repeat takes the number of the latest new token above it.
    numbers = np.maximum.accumulate(is_new.cumsum().reshape(is_new.shape) * is_new) - 1
    counts = is_new.sum(1)
    row_starts = (counts.cumsum() - counts)[np.searchsorted(rows, rows)]
    places, stops = numbers - row_starts[:, None], counts.cumsum() - row_starts

    shape = rows[-1] + 1, stops.max()
    # Padding repeats a real token, and no other token attends to it.
    ids, depths = np.full(shape, inputs[0, 0]), np.zeros(shape, np.int64)
    ends = np.tile(np.arange(1, shape[1] + 1), (shape[0], 1))
    window, depth = is_real.nonzero()
    at = rows[window], places[is_real]
    ids[at], depths[at] = inputs[is_real], depth
    np.maximum.at(ends, at, stops[window])
    return Packed(ids, depths, ends, places)


def cut_into_rows(
    lengths: np.ndarray, shared: np.ndarray, loads: np.ndarray, widest: int, row_cost: float
) -> list[tuple[int, int, int]]:
    """The first window, the one after the last, and the width of each row. The windows are in sorted order.

    `shared` counts the tokens that each window has in common with the one before. A row that begins there must
    read them again, and a wide row costs more in attention. Each row ends where the two cost least for each token.
    A row's `loads` add up to at most 1.
    """
    reached, repeated = (lengths - shared).cumsum(), np.append(shared[1:], 0)
    loaded = np.append(0, loads.cumsum())
    rows, first = [], 0
    while first < len(lengths):
        before = reached[first] - lengths[first]
        narrow_enough = reached.searchsorted(before + widest, side="right")
        light_enough = loaded.searchsorted(loaded[first] + 1, side="right") - 1
        last = max(int(min(narrow_enough, light_enough)), first + 1)
        widths = reached[first:last] - before
        costs = (repeated[first:last] + row_cost + _ROW_PADDING) / widths + widths / PAIRS_PER_TOKEN
        best = int(costs.argmin())
        rows.append((first, first + best + 1, int(widths[best])))
        first += best + 1
    return rows
