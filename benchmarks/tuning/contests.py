"""Which tiles compete, on which inputs, and for which rule of the table."""

from dataclasses import dataclass

import torch

from benchmarks.support.heads import GEMMA_2, GEMMA_3, GPT2, LLAMA_3, TINY, HeadCase, Shape
from fused_logprobs.gpu.cards import Card
from fused_logprobs.gpu.tiles import Kernel, Problem, Rule, Tile, choose_tile

FEW_ROWS, MANY_ROWS = 64, 8192
# Up to here the softmax is a large part of the work, and another tile may win.
SMALL_HIDDEN_SIZE = 1024

# A tile with a cap on registers lets two programs share a processor, so that one's softmax overlaps the
# other's matmul. The cap also tells the grid so, which is why 255 is not idle.
TMA_TILES = {
    "many rows": [
        Tile(128, 256, 64, 8, 4, tma=True, flatten=True),
        Tile(128, 128, 64, 4, 3, tma=True, flatten=True, registers=255),
        Tile(128, 128, 64, 8, 3, tma=True, flatten=True, registers=128),
        Tile(64, 256, 32, 4, 5, tma=True, flatten=True, registers=255),
        Tile(128, 128, 64, 4, 3, tma=True, registers=255),
        Tile(128, 128, 64, 8, 3, tma=True, registers=128),
        # Half the logits for each thread, which leaves room for a softcap and for `token_stats`.
        Tile(64, 128, 64, 4, 4, tma=True, flatten=True, registers=255),
        Tile(128, 256, 64, 8, 4, tma=True),
        Tile(256, 128, 64, 8, 4, tma=True, flatten=True),
        Tile(128, 256, 64, 8, 3, tma=True, flatten=True),
        Tile(128, 128, 64, 8, 6, tma=True, flatten=True),
    ],
    "few rows": [
        Tile(64, 128, 128, 4, 4, tma=True, flatten=True),
        Tile(64, 128, 64, 4, 4, tma=True, flatten=True, registers=255),
        Tile(64, 256, 64, 4, 5, tma=True, flatten=True),
        Tile(64, 128, 64, 4, 8, tma=True, flatten=True),
        Tile(64, 64, 128, 4, 3, tma=True, flatten=True, registers=255),
    ],
    "two heads": [
        Tile(128, 128, 64, 8, 3, tma=True, flatten=True),
        Tile(128, 128, 32, 8, 6, tma=True, flatten=True),
        Tile(64, 128, 32, 4, 4, tma=True, flatten=True, registers=255),
        Tile(128, 64, 32, 4, 4, tma=True, flatten=True, registers=255),
        Tile(64, 64, 64, 4, 3, tma=True, flatten=True, registers=255),
        Tile(64, 128, 64, 4, 4, tma=True, registers=255),
        Tile(128, 64, 64, 4, 4, tma=True, registers=255),
        Tile(128, 128, 64, 8, 4, tma=True),
        Tile(128, 128, 128, 8, 3, tma=True),
    ],
}
POINTER_TILES = {
    "many rows": [
        Tile(128, 128, 64, 8, 3, flatten=True),
        Tile(128, 128, 64, 8, 3),
        Tile(128, 256, 64, 8, 3),
        Tile(256, 128, 64, 8, 3),
        Tile(128, 128, 64, 4, 3),
        Tile(128, 128, 32, 4, 4),
        Tile(128, 256, 32, 8, 4),
        Tile(128, 128, 32, 8, 2),
    ],
    "few rows": [
        Tile(64, 128, 64, 4, 4, flatten=True),
        Tile(64, 128, 64, 4, 3),
        Tile(64, 64, 128, 4, 3),
        Tile(64, 128, 128, 8, 3),
        Tile(64, 64, 32, 4, 2),
    ],
    "two heads": [
        Tile(64, 128, 64, 8, 3),
        Tile(64, 128, 32, 8, 4, flatten=True),
        Tile(128, 64, 64, 8, 3),
        Tile(128, 128, 32, 8, 4),
        Tile(64, 64, 64, 4, 4),
        Tile(128, 64, 32, 8, 2),
    ],
}
REHEARSAL_TILES = [Tile(64, 64, 32, 4, 2, tma=True)]


@dataclass(frozen=True)
class Contest:
    """Tiles that compete for one rule."""

    kernel: Kernel
    rows: int
    shapes: tuple[Shape, ...]
    max_rows: int | None = None
    max_hidden_size: int | None = None
    plain: bool = False
    """Whether the rule is for heads with no bias and no softcap, so that no other build can veto a tile."""

    def __str__(self) -> str:
        sizes = " and ".join(str(shape.hidden_size) for shape in self.shapes)
        return f"{self.kernel}, N={self.rows}, D={sizes}, {'plain heads' if self.plain else 'any head'}"

    @property
    def cases(self) -> list[HeadCase]:
        return [HeadCase(shape, self.rows) for shape in self.shapes]

    def tiles(self, card: Card) -> list[Tile]:
        """The table's present choice first, then the challengers that may fit the card."""
        problem = Problem(
            self.kernel,
            torch.float16,
            self.rows,
            self.shapes[0].hidden_size,
            tma_aligned=True,
            plain=self.plain,
        )
        fitting = [
            tile
            for tile in self._challengers(card)
            if tile.operand_bytes(self.kernel, 2) <= card.shared_memory
        ]
        return list(dict.fromkeys([choose_tile(card, problem), *fitting]))

    def rule(self, card: Card, winner: Tile, measured: str) -> Rule:
        return Rule(
            [card.arch], [self.kernel], 16, winner, self.max_rows, self.max_hidden_size, measured, self.plain
        )

    def _challengers(self, card: Card) -> list[Tile]:
        if card.interpreted:
            return REHEARSAL_TILES
        kind = "two heads" if self.kernel == "divergence" else "few rows" if self.max_rows else "many rows"
        if card.arch == "sm_90":
            return TMA_TILES[kind]
        has_tma = card.arch.startswith("sm_1")
        return POINTER_TILES[kind] + (TMA_TILES[kind] if has_tma else [])


def contests(kernel: Kernel, tiny: bool) -> list[Contest]:
    """In the order of their rules, narrowest first. Qwen3's shape is left for the benchmarks to judge by."""
    if tiny:
        return [Contest(kernel, 16, (TINY,))]
    few = [
        Contest(kernel, FEW_ROWS, (GEMMA_3, LLAMA_3), max_rows=FEW_ROWS, plain=True),
        Contest(kernel, FEW_ROWS, (GEMMA_2,), max_rows=FEW_ROWS),
    ]
    many = [
        Contest(kernel, MANY_ROWS, (GPT2, GEMMA_3), max_hidden_size=SMALL_HIDDEN_SIZE, plain=True),
        Contest(kernel, MANY_ROWS, (LLAMA_3,), plain=True),
        Contest(kernel, MANY_ROWS, (GEMMA_2,)),
    ]
    return many if kernel == "divergence" else few + many


def tile_name(tile: Tile | None) -> str:
    if tile is None:
        return "the torch backend"
    options = (
        ["TMA"] * tile.tma + ["flat"] * tile.flatten + [f"{tile.registers} registers"] * bool(tile.registers)
    )
    return ", ".join(
        [f"{tile.rows}×{tile.columns}×{tile.depth}", f"{tile.warps} warps", f"{tile.stages} stages", *options]
    )
