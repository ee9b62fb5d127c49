"""From token figures to each model's totals, and from those to its result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ppl.core.intervals import LEAST_DOCUMENTS, BlockSums
from ppl.core.protocols import LLAMA_CPP
from ppl.core.signature import Signature
from ppl.errors import PplError, option, warn
from ppl.inputs.corpus import Tally
from ppl.model.stored import Model
from ppl.results import PositionBin, Result, each_group, exp
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable
from ppl.scoring.window_table import Counts
from ppl.tokenizing.ids import added_tokens, text_prefix

_ROUNDING = 1e-5


@dataclass(frozen=True)
class Totals:
    """One model's sums, in float64. The totals of any split of the tokens add up to those of the whole."""

    counts: Counts = field(default_factory=Counts)
    nll: float = 0.0
    squares: float = 0.0
    kl: float = 0.0
    tokens: int = 0
    bytes: int = 0
    blocks: BlockSums = field(default_factory=BlockSums)
    # The same sums by document, which give an interval where the text is too short for blocks.
    documents: BlockSums = field(default_factory=BlockSums)
    # With several models on a run, the tokens at which the first choice is the base's.
    agreeing: int = 0

    @classmethod
    def of(cls, all_figures: TokenTable, model: int, counts: Counts) -> "Totals":
        """`model` is a place among the models of one run, whose figures these are."""
        scores, agreeing = all_figures.of_model(model), 0
        if "kl" in scores:
            agreeing = int(np.count_nonzero(scores["argmax"] == all_figures["argmax"][:, 0]))
        blocks, documents = BlockSums(), BlockSums()
        for sums, key in ((blocks, "block"), (documents, "document")):
            sums.add(scores[key], scores["nll"], scores["tokens"], scores["bytes"])
        nll, squares, kl = (
            float(scores[name].sum(dtype=float)) if name in scores else 0.0
            for name in ("nll", "squares", "kl")
        )
        return cls(
            counts,
            nll,
            squares,
            kl,
            int(scores["tokens"].sum()),
            int(scores["bytes"].sum()),
            blocks,
            documents,
            agreeing,
        )

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def llama_cpp_error(self) -> float | None:
        """One standard error of the perplexity, if tokens were independent."""
        if self.tokens < 2 or not math.isfinite(self.squares):
            return None
        mean = self.nll / self.tokens
        variance = self.squares / self.tokens - mean * mean
        return exp(mean) * math.sqrt(variance / (self.tokens - 1)) if variance > 0 else 0.0


@dataclass(frozen=True)
class Evaluation:
    """A corpus that has been scored to its end, or one group of it, with each model's totals."""

    corpus: Tally
    runs: Sequence[Run]
    totals: Sequence[Totals]
    # By field and value.
    groups: Mapping[str, Mapping[str, "Evaluation"]] | None = None
    # By model.
    by_position: Sequence[tuple[PositionBin, ...]] | None = None

    @property
    def _models(self) -> list[Model]:
        return [model for run in self.runs for model in run.models]

    def results(self) -> list[Result]:
        return [self.result(number) for number in range(len(self.totals))]

    def warn_of_reading(self) -> None:
        for model, totals in zip(self._models, self.totals, strict=True):
            if cut := totals.counts.cut_documents:
                warn(
                    f"{cut:,} of the chats and completions did not fit in one window, so their later tokens were "
                    f"scored without their beginning. {_window_advice(totals.counts.window_needed, model)}"
                )
            if mentioning := totals.counts.mentioning_documents:
                warn(
                    f"Texts that spell out special tokens, which are read as ordinary text: {mentioning:,}. "
                    f"To read them as tokens, use {option('special_tokens', 'parse')}."
                )

    def warn(self) -> None:
        """Of figures that are right for what was asked, but probably not what the user meant."""
        self.warn_of_reading()
        for model, totals in zip(self._models, self.totals, strict=True):
            if totals.nll > totals.tokens * math.log(model.path.width) * (1 + _ROUNDING):
                warn(
                    f"The loss is above that of a uniform guess among the {model.path.width:,} tokens of "
                    f"{model.name}. Check that the tokenizer is this model's, "
                    f"and whether it needs {option('bos', 'window')}."
                )

    def result(self, number: int) -> Result:
        """Of the model with this number."""
        run, model = [(run, model) for run in self.runs for model in run.models][number]
        corpus, totals, counts = self.corpus, self.totals[number], self.totals[number].counts
        if not totals.tokens:
            raise PplError(f"There is nothing to score: {_why_nothing(corpus, counts)}")
        all_text = "ids" not in corpus.kinds
        return Result(
            nll=totals.nll,
            tokens=totals.tokens,
            signature=str(self._signature(run, model, counts)),
            interval=totals.blocks.interval() or totals.documents.interval(LEAST_DOCUMENTS),
            bytes=totals.bytes if all_text else None,
            words=counts.words if all_text and totals.tokens == counts.tokens else None,
            unscored_tokens=counts.tokens - totals.tokens,
            documents=corpus.documents,
            skipped_rows=corpus.skipped_rows,
            llama_cpp_error=totals.llama_cpp_error() if run.rules.protocol is LLAMA_CPP else None,
            model=model.name,
            path=model.path.name,
            backend=model.backend,
            model_bytes=model.model_bytes,
            bits_per_weight=model.bits_per_weight,
            cut_documents=counts.cut_documents,
            empty_documents=corpus.empty_documents,
            groups=each_group(lambda group: group.result(number), self.groups),
            by_position=None if self.by_position is None else self.by_position[number],
        )

    def _signature(self, run: Run, model: Model, counts: Counts) -> Signature:
        bos_rules, longest = counts.bos_rules, min(counts.window_needed, run.rules.for_prompts.window)
        reading = "markup" if counts.markup_documents else run.rules.changed_reading
        tokenizer = run.tokenizer.loaded if self.corpus.kinds - {"ids"} else None
        has_plain_text = tokenizer is not None and self.corpus.kinds & {"text", "completion"}
        before, after = added_tokens(run.tokenizer.loaded, run.rules) if has_plain_text else ([], [])
        prefix = run.tokenizer.prefix if tokenizer is None else text_prefix(tokenizer, run.rules)
        return Signature(
            protocol=run.rules.protocol.name,
            window=run.rules.window,
            stride=max(run.rules.stride_under(rule, 1 + len(before)) for rule in bos_rules),
            longest_window=longest if longest > run.rules.window else None,
            bos="+".join(bos_rules),
            prefix=None if set(bos_rules) == {"never"} else prefix,
            added=",".join(map(str, before + after)) or None,
            special_tokens=None if tokenizer is None else reading,
            dtype=model.dtype,
            logits=model.rounded_logits,
            tokenizer=None if tokenizer is None else tokenizer.digest,
            text=self.corpus.text_digest,
        )


def _window_advice(needed: int, model: Model) -> str:
    if model.context is not None and needed > model.context:
        return f"The longest needs {option('window', needed)}, which is above the model's context of {model.context}."
    return f"Use {option('window', needed)} to hold them."


def _why_nothing(corpus: Tally, counts: Counts) -> str:
    if not counts.tokens:
        skipped = f", apart from {corpus.skipped_rows} bad rows" if corpus.skipped_rows else ""
        return f"the input is empty{skipped}."
    if corpus.kinds == {"text"} or counts.tokens <= corpus.documents:
        return (
            "a document's first token has no context, and no document has a second. "
            f"Give a longer text, or use {option('bos', 'document')}."
        )
    return "no document has a completion, an assistant's turn or a label to predict."
