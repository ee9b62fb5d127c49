"""What each of two processes does for test_two_processes.py. It writes what it saw as JSON."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from ppl.compat.trainer import PerplexityCallback
from tests.compat import training


def train(folder):
    plain, watched = (
        training.trained(folder, callbacks, ddp_backend="gloo")
        for callbacks in ([], [PerplexityCallback(training.TEXTS, steps=2)])
    )
    return {
        "wrapper": type(watched.model_wrapped).__name__,
        "losses": [training.logged(run.state.log_history, "loss") for run in (plain, watched)],
        "figures": training.logged(watched.state.log_history),
        "expected": training.plain_perplexity(plain.model),
    }


def measure():
    """Process 0 has one token of probability 1/2, and process 1 has three of 1/32."""
    from ppl.compat.torchmetrics import Perplexity

    metric = Perplexity()
    if dist.get_rank() == 0:
        metric.update(torch.zeros(1, 1, 2), torch.zeros(1, 1, dtype=torch.long))
    else:
        metric.update_hidden(torch.ones(1, 3, 4), torch.ones(32, 4), torch.zeros(1, 3, dtype=torch.long))
    return metric.compute().item()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    seen = train(folder) | {"metric": measure() if find_spec("torchmetrics") else None}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
