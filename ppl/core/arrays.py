"""Operations on arrays that numpy lacks."""

from collections.abc import Iterator

import numpy as np


def group_places(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, from the least, with the places that hold it, in order."""
    order = np.argsort(keys, kind="stable")
    found, starts = np.unique(keys[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts)[1:], strict=True)
