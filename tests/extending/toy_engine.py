"""An engine with no torch module: a token's hidden state is the mean embedding of the tokens up to it."""

import torch

from ppl import Head
from ppl.model.engine import Engine, ModelInfo
from ppl.model.heads import FusedHead


class MeanEngine(Engine):
    def __init__(self, seed=0):
        self.seed = seed
        self.embeddings = torch.randn(320, 8, generator=torch.Generator().manual_seed(seed))
        self.info = ModelInfo("mean", "float32", context=64, input_vocabulary=320)
        self.head = FusedHead.of(Head(self.embeddings))

    def hidden_states(self, batches):
        # Like an engine that streams its layers, it takes all the batches before it answers for the first.
        for batch in list(batches):
            sums = self.embeddings[batch.inputs].cumsum(1)
            yield (sums / torch.arange(1, sums.shape[1] + 1)[:, None])[batch.rows, batch.positions]

    def fingerprint(self):
        return {"seed": self.seed}
