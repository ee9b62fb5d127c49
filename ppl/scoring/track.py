"""One way of scoring a corpus, with the totals that it gathers. A comparison may run two."""

from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from ppl.core.protocols import LLAMA_CPP
from ppl.core.signature import Signature
from ppl.errors import PplError
from ppl.inputs.corpus import Corpus, Unit
from ppl.model.causal import CausalModel
from ppl.model.identity import identity
from ppl.results import Result
from ppl.scoring.figures import Scores, Tally
from ppl.scoring.loop import Loop
from ppl.scoring.window_table import Facts
from ppl.tokenizing.ids import Planner


class Watcher(Protocol):
    """Sees every scored row once, in no set order. Each process has its own; they are pickled and merged."""

    def watch(self, unit: Unit, scores: Scores) -> None: ...

    def merge(self, other: Self) -> None: ...


@dataclass
class Totals:
    facts: Facts = field(default_factory=Facts)
    tally: Tally = field(default_factory=Tally)
    # The base model's, where a pair is scored together.
    base_tally: Tally = field(default_factory=Tally)
    watchers: list[Watcher] = field(default_factory=list)

    def add(self, unit: Unit, scores: Scores) -> None:
        if not len(scores):
            return
        self.tally.add(scores)
        if "base_nll" in scores.columns:
            self.base_tally.add(scores.of_base())
        for watcher in self.watchers:
            watcher.watch(unit, scores)

    def merge(self, other: "Totals") -> None:
        self.facts.merge(other.facts)
        self.tally.merge(other.tally)
        self.base_tally.merge(other.base_tally)
        for watcher, others in zip(self.watchers, other.watchers, strict=True):
            watcher.merge(others)


@dataclass
class Track:
    planner: Planner
    loop: Loop
    # Whether entropy, rank and first choice are computed.
    statistics: bool = False
    totals: Totals = field(default_factory=Totals)

    @property
    def keeps_tokens(self) -> bool:
        """Whether a saved run needs a row for each token, or only sums."""
        return self.statistics or len(self.loop.models) > 1

    def settings(self) -> dict[str, Any]:
        """What must not change while a run is resumed."""
        rules, models = self.planner.rules, self.loop.models
        encoder = models[0].encoder_if_any()
        return {
            "protocol": rules.protocol.name,
            "window": rules.window,
            "stride": rules.stride,
            "bos": rules.bos,
            "tokenizer": encoder and [encoder.digest, encoder.adds_bos, encoder.prefix],
            "models": [identity(model) for model in models],
        }

    def results(self, corpus: Corpus) -> list[Result]:
        """One for each of the loop's models."""
        if not self.totals.tally.tokens:
            raise PplError(_why_nothing(corpus, self.totals.facts))
        tallies = [self.totals.base_tally, self.totals.tally][-len(self.loop.models) :]
        return [self._result(corpus, *side) for side in zip(self.loop.models, tallies, strict=True)]

    def _result(self, corpus: Corpus, model: CausalModel, tally: Tally) -> Result:
        facts, all_text = self.totals.facts, "ids" not in corpus.kinds
        return Result(
            nll=tally.nll,
            tokens=tally.tokens,
            signature=str(self._signature(corpus, model)),
            interval=tally.blocks.interval(),
            bytes=tally.bytes if all_text else None,
            words=facts.words if all_text and tally.tokens == facts.tokens else None,
            unscored_tokens=facts.tokens - tally.tokens,
            documents=corpus.documents,
            skipped_rows=corpus.skipped_rows,
            llama_cpp_error=tally.llama_cpp_error() if self.planner.rules.protocol is LLAMA_CPP else None,
            model=model.name,
            path=model.path.name,
            backend=model.backend,
        )

    def _signature(self, corpus: Corpus, model: CausalModel) -> Signature:
        rules, used = self.planner.rules, self.totals.facts.bos_rules
        has_text = bool(corpus.kinds - {"ids"})
        return Signature(
            protocol=rules.protocol.name,
            window=rules.window,
            stride=max(rules.stride_under(rule) for rule in used),
            bos="+".join(used),
            prefix=None if used == ["never"] else self.planner.prefix_for(has_text),
            dtype=model.dtype,
            logits=model.rounded_logits,
            tokenizer=self.planner.encoder().digest if has_text else None,
            text=corpus.text_digest,
        )


def _why_nothing(corpus: Corpus, facts: Facts) -> str:
    if not facts.tokens:
        skipped = f", apart from {corpus.skipped_rows} bad rows" if corpus.skipped_rows else ""
        return f"There is nothing to score: the input is empty{skipped}."
    if corpus.kinds == {"text"} or facts.tokens <= corpus.documents:
        return (
            "There is nothing to score: a document's first token has no context, and no document has a second. "
            "Give a longer text, or use --bos document."
        )
    return (
        "There is nothing to score: no document has a completion, an assistant's turn or a label to predict."
    )
