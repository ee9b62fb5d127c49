"""Perplexity as it is computed without this package. Each loop starts from text, and gives the summed NLL."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from benchmarks.suites.models import Loaded

IGNORED = -100


@dataclass(frozen=True)
class Total:
    nll: float
    tokens: int


@dataclass(frozen=True)
class LoopWindow:
    ids: Tensor
    scored: int
    """How many of its last tokens are scored."""

    @property
    def labels(self) -> Tensor:
        labels = self.ids.clone()
        labels[: -self.scored] = IGNORED
        return labels


def guide_loop(loaded: Loaded, texts: list[str], window: int, stride: int) -> Total:
    """The method of Hugging Face's perplexity guide: the model's own loss, on one window at a time."""
    nll, tokens = _zero(loaded), 0
    for each in _windows(loaded, texts, window, stride):
        nll += loaded.model(each.ids[None], labels=each.labels[None]).loss * each.scored
        tokens += each.scored
    return Total(nll.item(), tokens)


def batched_loop(loaded: Loaded, texts: list[str], window: int, stride: int, batch_tokens: int) -> Total:
    """The same at its best: sorted by length, padded on the right, with no mask and no cache."""
    waiting = sorted(_windows(loaded, texts, window, stride), key=lambda each: -len(each.ids))
    nll, tokens = _zero(loaded), 0
    while waiting:
        size = max(1, batch_tokens // len(waiting[0].ids))
        batch, waiting = waiting[:size], waiting[size:]
        ids = pad_sequence([each.ids for each in batch], batch_first=True)
        labels = pad_sequence([each.labels for each in batch], batch_first=True, padding_value=IGNORED)
        scored = sum(each.scored for each in batch)
        nll += loaded.model(ids, labels=labels, use_cache=False).loss * scored
        tokens += scored
    return Total(nll.item(), tokens)


@torch.no_grad()
def reference_loop(loaded: Loaded, texts: list[str], window: int, stride: int) -> Total:
    """What the contenders are checked against: the model's own logits, with no labels and no padding."""
    nll, tokens = _zero(loaded), 0
    for each in _windows(loaded, texts, window, stride):
        logits = loaded.model(each.ids[None, :-1], use_cache=False, logits_to_keep=each.scored).logits[0]
        nll += cross_entropy(logits.float(), each.ids[-each.scored :], reduction="none").double().sum()
        tokens += len(logits)
    return Total(nll.item(), tokens)


def _windows(loaded: Loaded, texts: list[str], window: int, stride: int) -> Iterator[LoopWindow]:
    for row in loaded.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids:
        ids, reached = torch.tensor(row, device=loaded.model.device), 0
        for start in range(0, len(ids), stride):
            stop = min(start + window, len(ids))
            if scored := stop - max(reached, start + 1):
                yield LoopWindow(ids[start:stop], scored)
            if (reached := stop) == len(ids):
                break


def _zero(loaded: Loaded) -> Tensor:
    """Sums stay on the device, so that no loop waits for it between windows."""
    return torch.zeros((), dtype=torch.float64, device=loaded.model.device)
