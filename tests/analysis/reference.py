"""What a comparison should find, from plain logits."""

from dataclasses import dataclass

import torch

from tests import tiny

# Each fits in one window, and together they are long enough for an interval.
TEXTS = [tiny.prose(4 + seed % 9, seed) for seed in range(180)]


@dataclass(frozen=True)
class Plain:
    """One entry for each scored token."""

    places: list[tuple[int, int]]
    base_nll: torch.Tensor
    nll: torch.Tensor
    kl: torch.Tensor
    agrees: torch.Tensor


def plain(base, other, documents):
    """KL renormalizes over the columns that both heads have; all else uses each head's full width."""
    first, second = (
        torch.cat([tiny.plain_logprobs(model, ids) for ids in documents]) for model in (base, other)
    )
    targets = torch.tensor([token for ids in documents for token in ids[1:]])[:, None]
    shared = min(first.shape[1], second.shape[1])
    p, q = first[:, :shared].log_softmax(1), second[:, :shared].log_softmax(1)
    return Plain(
        [(index, position) for index, ids in enumerate(documents) for position in range(1, len(ids))],
        -first.gather(1, targets)[:, 0],
        -second.gather(1, targets)[:, 0],
        (p.exp() * (p - q)).sum(1),
        first.argmax(1) == second.argmax(1),
    )


def blunt(seed=0, **settings):
    """Nearly uniform, so on random text it beats a tiny model, which is confidently wrong."""
    model = tiny.model(seed, **settings)
    model.transformer.ln_f.weight.data *= 0.1
    return model


def noisy(size):
    """The tiny model with this much noise in its weights, as a quantized copy has."""
    model, generator = tiny.model(), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model
