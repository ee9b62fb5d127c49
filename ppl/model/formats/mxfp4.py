"""MXFP4 experts as gpt-oss has them."""

from dataclasses import replace
from typing import Any

from ppl.checkpoints.locating import Checkpoint
from ppl.model.formats.contents import Contents
from ppl.model.formats.numbers import FP4
from ppl.model.formats.scaled import Layout
from ppl.model.formats.settings import declared_settings
from ppl.model.weights import SavedWeights


def read_mxfp4(checkpoint: Checkpoint, config: Any, quantize_activations: bool) -> SavedWeights | None:
    if declared_settings(config).get("quant_method") != "mxfp4":
        return None
    contents = Contents(checkpoint, "mxfp4", quantize_activations)
    for layer, _ in contents.layers("blocks"):
        blocks, scale = contents.take(f"{layer}blocks"), contents.take(f"{layer}scales")
        *outer, groups, size = blocks.shape
        layout = Layout(FP4, (*outer, 2 * groups * size), (1, 2 * size), dense_transposed=len(outer) == 2)
        contents.add(
            layer, "MXFP4", layout, None, values=replace(blocks, shape=(*outer, groups * size)), scale=scale
        )
    if not contents.weights:
        contents.refuse("it holds no blocks of MXFP4")
    return contents.finish(config)
