"""The public functions: they check their arguments, flatten the rows and call the registered operators."""

from typing import Literal, overload

from torch import Tensor

from fused_logprobs import library
from fused_logprobs.checks import check_rows, checked_head
from fused_logprobs.head import Head
from fused_logprobs.results import TokenDivergence, TokenStats, TokenStatsWithVariance


def token_logprobs(
    hidden: Tensor, head: Head | Tensor, targets: Tensor, *, ignore_index: int = -100, backend: str = "auto"
) -> Tensor:
    """Return the log-probability of each target, without storing the logits.

    Args:
        hidden: (..., D) in float32, float16 or bfloat16. Nothing is shifted: row i scores `targets[i]`.
        head: a `Head`, or its (V, D) weight alone.
        targets: (...) token ids. One outside the vocabulary is an error on a CPU, and gives NaN elsewhere.
        ignore_index: the target that marks a row to skip. Its result is 0.
        backend: "auto" (Triton on a GPU), "triton" or "torch".

    Returns:
        (...) in float32, in nats. Forward only: `backward` raises an error.
    """
    operands = _operands(hidden, checked_head(hidden, head, targets))
    return library.token_logprobs(*operands, _flat(targets), ignore_index, backend).view(targets.shape)


@overload
def token_stats(
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    *,
    ignore_index: int = ...,
    backend: str = ...,
    variance: Literal[False] = ...,
) -> TokenStats: ...
@overload
def token_stats(
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    *,
    ignore_index: int = ...,
    backend: str = ...,
    variance: Literal[True],
) -> TokenStatsWithVariance: ...
def token_stats(
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    backend: str = "auto",
    variance: bool = False,
) -> TokenStats | TokenStatsWithVariance:
    """Like `token_logprobs`, with each row's entropy, first choice and target rank from the same pass.

    `variance` adds a fifth field: the variance of the row's log-probabilities under its own distribution.
    """
    operands = _operands(hidden, checked_head(hidden, head, targets))
    operator = library.token_stats_with_variance if variance else library.token_stats
    fields = (
        field.view(targets.shape) for field in operator(*operands, _flat(targets), ignore_index, backend)
    )
    return TokenStatsWithVariance(*fields) if variance else TokenStats(*fields)


def token_divergence(
    base_hidden: Tensor,
    base_head: Head | Tensor,
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    backend: str = "auto",
) -> TokenDivergence:
    """Compare two models' predictions of the same targets, without storing the logits of either.

    Each pair of hidden states and head is as in `token_logprobs`. The pairs may differ in hidden size, dtype
    and vocabulary width. Log-probabilities and first choices use each head's full width, and KL renormalizes
    over the leading columns that both have. A target must lie within both.
    """
    base = _operands(base_hidden, checked_head(base_hidden, base_head, targets, "base_"))
    other = _operands(hidden, checked_head(hidden, head, targets))
    fields = library.token_divergence(*base, *other, _flat(targets), ignore_index, backend)
    return TokenDivergence(*(field.view(targets.shape) for field in fields))


def logit_logprobs(
    logits: Tensor, targets: Tensor, *, ignore_index: int = -100, backend: str = "auto"
) -> Tensor:
    """Like `token_logprobs`, for (..., V) logits that already exist. No float32 copy of them is made."""
    check_rows("logits", logits, targets)
    # Keep (batch, time, V): flattening the usual slice logits[:, :-1] would copy it.
    sequences = logits.flatten(0, -3) if logits.ndim >= 3 else logits.reshape(1, -1, logits.shape[-1])
    return library.logit_logprobs(sequences, _flat(targets), ignore_index, backend).view(targets.shape)


def _operands(hidden: Tensor, head: Head) -> tuple[Tensor, Tensor, Tensor | None, float, float | None]:
    softcap = float(head.softcap) if head.softcap else None
    return hidden.reshape(-1, head.hidden_size), head.weight, head.bias, float(head.scale), softcap


def _flat(targets: Tensor) -> Tensor:
    return targets.reshape(-1).long().contiguous()
