"""How rows and vocabulary are shared out among programs."""

import functools
from dataclasses import dataclass

from fused_logprobs.gpu.tiles import Tile

MIB = 2**20
# The merge holds all of a row's splits at once.
MAX_SPLITS = 256
PARTIALS_BYTES = 16 * MIB
HIDDEN_BYTES_IN_L2 = 16 * MIB
# What it costs a program to start and to store its results, in tiles. An estimate.
PROGRAM_OVERHEAD = 0.25


@dataclass(frozen=True)
class Grid:
    """One program for each block of rows and each split of the vocabulary."""

    row_blocks: int
    splits: int
    split_columns: int
    group_blocks: int
    """How many blocks of rows go through the whole vocabulary before the next ones start."""

    @property
    def programs(self) -> int:
        return self.row_blocks * self.splits


@functools.lru_cache(maxsize=4096)
def plan_grid(
    rows: int, columns: int, tile: Tile, processors: int, hidden_bytes: int, partial_bytes: int
) -> Grid:
    """Choose a grid. `hidden_bytes` is one row's size, and `partial_bytes` what one split stores for one row."""
    row_blocks, tiles = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    # One split is kept for the columns that only the wider of two heads has.
    most_splits = max(1, min(MAX_SPLITS - 1, PARTIALS_BYTES // (rows * partial_bytes)))
    shortest = ceil_div(tiles, most_splits)
    slots = processors * (2 if tile.registers else 1)

    def duration(split_tiles: int) -> float:
        waves = ceil_div(row_blocks * ceil_div(tiles, split_tiles), slots)
        return waves * (split_tiles + PROGRAM_OVERHEAD)

    split_tiles = min(range(shortest, max(8, 2 * shortest) + 1), key=duration)
    # Equal groups: a short last one would read the whole weight for a few rows.
    groups = min(row_blocks, ceil_div(rows * hidden_bytes, HIDDEN_BYTES_IN_L2))
    return Grid(
        row_blocks, ceil_div(tiles, split_tiles), split_tiles * tile.columns, ceil_div(row_blocks, groups)
    )


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
