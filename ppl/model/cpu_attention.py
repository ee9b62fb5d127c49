"""Quicker float32 attention on a CPU. Each function returns None for a call that it does not suit."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fused_logprobs.chunked import onednn
from fused_logprobs.chunked.autotuning import Autotuner, Call, sample

QUERY_BLOCK = 192
# Attention in blocks must leave out this much of the work to repay its extra calls and copy.
_LEAST_SAVING = 0.3
CAUSAL_BLOCK = 256
# With fewer queries for each key head, the calls cost more than they save. With more, a block outgrows the cache.
LEAST_QUERIES, _MOST_QUERIES = 2048, 16384
# oneDNN keeps code for each shape, so lengths are padded to a multiple of this.
_LENGTH_MULTIPLE = 64
# Between these, a row's sum of powers of two has lost nothing to float32's range.
_LEAST_SUM, _MOST_SUM = 2.0**-80, 2.0**80


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor | None:
    if attn_mask is not None:
        return _masked(query, key, value, attn_mask, **options)
    suits = (
        options.get("is_causal")
        and not options.get("dropout_p")
        and query.ndim == 4
        and key.shape == value.shape == (len(query), key.shape[1], *query.shape[2:])
        and (options.get("enable_gqa") or query.shape == key.shape)
        and query.shape[2] > 2 * CAUSAL_BLOCK
        and LEAST_QUERIES <= query.shape[2] * (query.shape[1] // key.shape[1]) <= _MOST_QUERIES
    )
    if not (suits and onednn.is_enabled() and _CAUSAL.rival_wins()):
        return None
    return _causal(query, key, value, options.get("scale"))


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention with oneDNN's matmuls in place of MKL's. The heads that share a key head go together."""
    batch, heads, length, size = query.shape
    padded, key_heads = length + -length % _LENGTH_MULTIPLE, key.shape[1]
    # (batch, key heads, tokens, ...), in chunks that make the softmax's exponentials powers of two.
    queries = query.new_empty(batch, key_heads, padded, heads // key_heads, size)
    factor = (size**-0.5 if scale is None else scale) * math.log2(math.e)
    torch.mul(query.unflatten(1, (key_heads, -1)).transpose(2, 3), factor, out=queries[:, :, :length])
    queries[:, :, length:] = 0
    keys, values = (functional.pad(it, (0, 0, 0, padded - length)).contiguous() for it in (key, value))
    output = query.new_empty(batch, padded, key_heads, heads // key_heads, size)
    for row in range(batch):
        for head in range(key_heads):
            _one_key_head(queries[row, head], keys[row, head], values[row, head], output[row, :, head])
    return output[:, :length].flatten(2, 3).transpose(1, 2)


def _one_key_head(queries: Tensor, keys: Tensor, values: Tensor, output: Tensor) -> None:
    """Attention for one key head. `queries` and `output` are (tokens, heads, size)."""
    later = queries.new_full((CAUSAL_BLOCK, CAUSAL_BLOCK), -math.inf).triu(1)[:, None]
    # Finding each row's maximum is slow, and seldom needed.
    needs_maximum, start = False, 0
    while start < len(keys):
        stop = min(start + CAUSAL_BLOCK, len(keys))
        block = queries[start:stop]
        scores = onednn.linear(block.flatten(0, 1), keys[:stop]).unflatten(0, block.shape[:2])
        scores[..., start:].add_(later[: len(block), :, : len(block)])
        if needs_maximum:
            scores -= scores.amax(-1, keepdim=True)
        sums = scores.exp2_().sum(-1, keepdim=True)
        least, most = sums.aminmax()
        if needs_maximum or _LEAST_SUM < float(least) <= float(most) < _MOST_SUM:
            weighted = onednn.linear(scores.flatten(0, 1), values[:stop].T)
            torch.div(weighted.view(block.shape), sums, out=output[start:stop])
            start = stop
        else:
            needs_maximum = True


def _causal_kernels() -> tuple[Call, Call]:
    query, key = sample(1, 4, 1024, 64), sample(1, 1, 1024, 64)
    attend = functional.scaled_dot_product_attention
    return lambda: attend(query, key, key, is_causal=True, enable_gqa=True), lambda: _causal(
        query, key, key, None
    )


_CAUSAL = Autotuner(_causal_kernels)


def _masked(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, **options: Any) -> Tensor | None:
    """Give each block of queries only the keys that it may see.

    Under a mask, such as a sliding window's, PyTorch scores every pair and then throws most of them away.
    """
    if attn_mask.dtype is not torch.bool or options.get("is_causal"):
        return None
    queries, keys = query.shape[-2], key.shape[-2]
    if queries <= QUERY_BLOCK or attn_mask.shape[-2:] != (queries, keys):
        return None
    blocks = [slice(start, start + QUERY_BLOCK) for start in range(0, queries, QUERY_BLOCK)]
    spans = [_visible_keys(attn_mask[..., block, :]) for block in blocks]
    masks = [attn_mask[..., block, span] for block, span in zip(blocks, spans, strict=True)]
    if sum(mask.numel() for mask in masks) > (1 - _LEAST_SAVING) * attn_mask.numel():
        return None
    outputs = [
        functional.scaled_dot_product_attention(
            query[..., block, :], key[..., span, :], value[..., span, :], mask, **options
        )
        for block, span, mask in zip(blocks, spans, masks, strict=True)
    ]
    return torch.cat(outputs, -2)


def _visible_keys(mask: Tensor) -> slice:
    """From the first key that any of these queries sees to the last."""
    visible = mask.flatten(0, -2).any(0).nonzero()
    return slice(int(visible[0]), int(visible[-1]) + 1) if len(visible) else slice(0, mask.shape[-1])
