"""How much probability a model gives to a whole set of tokens."""

import torch
from torch import Tensor

from fused_logprobs import Head, token_logprobs
from ppl.model import float32
from ppl.model.paths import FusedPath, Path, in_chunks

# The most weights that are copied out of a head at once: 64 MiB in float32.
_COPIED_WEIGHTS = 1 << 24


def log_mass(path: Path, rows: Tensor, is_member: Tensor) -> Tensor:
    """For each row, the log of the summed probability of the columns that `is_member`, (V,) on the host, marks."""
    if isinstance(path, FusedPath):
        members, others = (_log_sum_exp(path, rows, marks) for marks in (is_member, ~is_member))
        return members - torch.logaddexp(members, others)

    def of_chunk(chunk: slice) -> dict[str, Tensor]:
        logprobs = path.logits(rows[chunk]).log_softmax(-1)
        return {"mass": logprobs.masked_fill_(~is_member.to(logprobs.device), -torch.inf).logsumexp(-1)}

    with path.held():
        return in_chunks(of_chunk, rows, path.width)["mass"]


def _log_sum_exp(path: FusedPath, rows: Tensor, marks: Tensor) -> Tensor:
    """Of the marked logits, without storing them: any one logit, less its log-probability among them.

    The op gets a head of those columns alone. A bias of -inf would not do, since a softcap lifts it to -cap.
    """
    head = path.head
    rows, marks = rows.to(head.weight.device), marks.to(head.weight.device)
    if head.bias is not None and not head.softcap:
        # These add nothing, and would give NaN as the one logit.
        marks = marks & (head.bias != -torch.inf)
    firsts = torch.zeros(len(rows), dtype=torch.long, device=rows.device)
    total = torch.full((len(rows),), -torch.inf, device=rows.device)
    marked, step = marks.nonzero()[:, 0], max(_COPIED_WEIGHTS // head.hidden_size, 1)
    for columns in marked.split(step) if len(marked) else ():
        part = Head(
            head.weight[columns], None if head.bias is None else head.bias[columns], head.scale, head.softcap
        )
        first = part.columns(0, 1)
        logit = path.transform(float32.linear(rows, first.weight, first.bias))[:, 0]
        total = torch.logaddexp(total, logit - token_logprobs(rows, part, firsts, backend=path.backend))
    return total
