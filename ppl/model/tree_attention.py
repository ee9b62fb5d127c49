"""Run a model on rows that each hold a tree of tokens, with a mask under which a token sees only its ancestors."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ppl.model import live
from ppl.model.cache import SHARED_KINDS
from ppl.model.forward import Forward

# From 8,192 on, Llama 4 scales attention by a token's place in its row, which packing moves by up to 1,024.
_LONGEST = 7168


def longest_packed(model: nn.Module) -> int:
    """The longest input that this model may read in a packed row. 0 if none.

    Its attention must follow the mask alone, as transformers declares for the models that vLLM can run.
    No layer may be recurrent. A sliding window is no part of our mask, so an input must lie within it.
    """
    config = live.text_config(model)
    is_masked = getattr(config, "_attn_implementation", None) in ("sdpa", "eager")
    if not (is_masked and getattr(model, "_supports_attention_backend", False)):
        return 0
    try:
        layers = DynamicCache(config=config).layers
    # The model has a kind of layer that only its own cache knows.
    except (KeyError, AttributeError):
        return 0
    if not all(type(layer) in SHARED_KINDS for layer in layers):
        return 0
    return min([_LONGEST, *(getattr(layer, "sliding_window", _LONGEST) for layer in layers)])


def read_trees(forward: Forward, trees: Tensor, start: int, cache: Any) -> Tensor:
    """The head's inputs. `trees` is (3, rows, width): each token's id, its depth, and the end of its descendants.

    Every token also sees the `start` tokens that are in `cache`.
    """
    ids, depths, ends = trees
    places = torch.arange(ids.shape[1], device=ids.device)
    sees = (places[None, :] <= places[:, None]) & (places[:, None] < ends[:, None, :])
    mask = torch.cat([sees.new_ones(*ids.shape, start), sees], -1)[:, None]
    if forward.has_eager_attention:
        mask = (~mask).to(forward.dtype) * torch.finfo(forward.dtype).min
    return forward.packed(ids, start + depths, mask, cache)
