"""Cut windows that begin alike into packed rows, in which each shared token stands once."""

import numpy as np

# Under a mask, attention scores every pair of a row's tokens. This many pairs cost as much as one more token.
PAIRS_PER_TOKEN = 4096
WIDEST_ROW = 1024
# A row costs about this many tokens of padding.
_ROW_PADDING = 16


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
