"""Our scores for each token, beside those of the model's own logits."""

import math
from contextlib import contextmanager

import numpy as np
import torch

from ppl.analysis.accumulators import Accumulator
from ppl.pipeline import evaluate_all, start_jobs
from ppl.scoring.token_table import TokenTable

# Close enough in length for the batcher to pad them into one batch.
LENGTHS = (24, 21, 17, 12)


def documents(lengths=LENGTHS, vocabulary=256, seed=0):
    """Ids under 16 are left out: tiny configs keep their special tokens there."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(16, vocabulary, (length,), generator=generator).tolist() for length in lengths]


def branching(header=80, questions=(30, 29, 27), choices=(1, 2, 6, 9), seed=0):
    """One header, questions of these lengths after it, and choices of these lengths after each question."""
    (start,), asked = documents([header], seed=seed), documents(questions, seed=seed + 1)
    return [
        start + question + choice
        for number, question in enumerate(asked)
        for choice in documents(choices, seed=seed + 2 + number)
    ]


def distinct_positions(texts):
    """How many different beginnings the model must read. It reads no document's last token."""
    return len({tuple(ids[:stop]) for ids in texts for stop in range(1, len(ids))})


@contextmanager
def body_inputs(model):
    """The shape of each batch of ids that the model gets meanwhile."""
    shapes = []

    def note(_, arguments, keywords):
        shapes.append(tuple(keywords.get("input_ids", *arguments).shape))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield shapes


@torch.no_grad()
def own_logits(model, ids):
    """(len(ids) - 1, V) in float64, from one document alone. Rows that an adapter puts in front are dropped."""
    inputs = torch.tensor([ids[:-1]], device=next(model.parameters()).device)
    inputs = torch.tensor([ids[:-1]]) if inputs.is_meta else inputs
    return model(input_ids=inputs, use_cache=False).logits[0, 1 - len(ids) :].double().cpu()


def own_nll(model, texts):
    """The NLL of every token after each document's first."""
    rows = [own_logits(model, ids).log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]] for ids in texts]
    return -torch.cat(rows).numpy()


def our_nll(scorer, texts):
    """The same from `evaluate` itself. The public `tokens` would not batch documents."""
    result, scores = recorded_tokens(scorer.run, texts)
    scores = scores.of_model(0)
    assert math.isclose(result.nll, scores["nll"].sum())
    return scores["nll"][np.lexsort((scores["position"], scores["document"]))]


def recorded_tokens(run, texts):
    """The result of a run, and its whole token table."""
    recorder = Recorder()
    with start_jobs(run.corpus(texts), [run]) as (job,):
        evaluate_all(job, [recorder])
    return job.totals.result(), TokenTable.concatenate([tokens for _, tokens in recorder.updates])


class Recorder(Accumulator):
    def __init__(self, needs=frozenset()):
        self.needs, self.updates = needs, []

    def update(self, chunk, tokens):
        self.updates.append((chunk, tokens))


def largest_error(scorer, model, texts=None):
    """In nats, over all tokens. NaN if either side has one."""
    texts = texts or documents()
    return float(np.abs(our_nll(scorer, texts) - own_nll(model, texts)).max())
