"""Load a model once, and score as often as needed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ppl.analysis.transcript import Transcript
from ppl.api.running import Location, OneResult, Run
from ppl.core.options import Options
from ppl.core.protocols import Rules
from ppl.errors import PplError
from ppl.inputs.documents import is_sequence
from ppl.inputs.rows import Source
from ppl.model.causal import CausalModel
from ppl.results import CompletionScore, DocumentScore, Result
from ppl.scoring.loop import Loop
from ppl.scoring.track import Track
from ppl.tokenizing.ids import Planner
from ppl.tokens import TokenScores


class Scorer:
    """`model` is a hub name, a folder or a live model. docs/python.md lists the options."""

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        self.options = Options.parse(options)
        self.model = CausalModel(model, tokenizer, self.options)
        self.planner = planner_for(self.model, self.options, self.model.context)
        self.loop = Loop(self.model, self.options.batch_tokens)

    def score(
        self,
        texts: Any,
        *,
        out: Location | None = None,
        save_tokens: bool = False,
        html: Location | None = None,
    ) -> Result:
        """The figures of the whole corpus. `out` is a folder to save and resume in; `html` is a page to write."""
        track = Track(self.planner, self.loop)
        run = Run(texts, [track], self.options)
        if html is None:
            return run.complete(OneResult(), out, save_tokens)
        from ppl.report.page import Page

        page = Page(html, [track], out)
        result = run.complete(OneResult(), out, save_tokens)
        if run.leads:
            page.write_score(result)
        return result

    def documents(self, texts: Any) -> Iterator[DocumentScore]:
        """Each document's figures, lazily and in input order."""
        run = Run(texts, [Track(self.planner, self.loop)], self.options)
        for document, (nll, tokens) in run.sums_by_document("nll", "tokens"):
            yield DocumentScore(document.index, nll, int(tokens), document.id)

    def completions(self, pairs: Iterable[Any]) -> Iterator[CompletionScore]:
        """The score of each (prompt, completion)'s completion alone, lazily and in input order."""
        rows = pairs if isinstance(pairs, Source) else map(_completion, pairs)
        run = Run(rows, [Track(self.planner, self.loop, statistics=True)], self.options)
        for _, (nll, tokens, misses) in run.sums_by_document("nll", "tokens", "misses"):
            yield CompletionScore(0.0 - nll, int(tokens), is_greedy=not misses)

    def tokens(self, text: Any) -> TokenScores:
        """One document, token by token."""
        transcript = Transcript()
        track = Track(self.planner, self.loop, statistics=True)
        track.totals.watchers.append(transcript)
        result = Run(text, [track], replace(self.options, distributed=False)).complete(OneResult())
        return TokenScores(transcript.tokens(self.planner, self.model.encoder_if_any()), result)


def perplexity(
    model: Any,
    texts: Any,
    *,
    tokenizer: Any = None,
    out: Location | None = None,
    save_tokens: bool = False,
    html: Location | None = None,
    **options: Any,
) -> Result:
    """Score `texts`, one string or an iterable of documents, with a model that is loaded for this call."""
    return Scorer(model, tokenizer, **options).score(texts, out=out, save_tokens=save_tokens, html=html)


def planner_for(model: CausalModel, options: Options, context: int | None) -> Planner:
    rules = Rules.settle(options.protocol, options.window, options.stride, options.bos, context)
    return Planner(rules, lambda: model.encoder, model.bos, model.prefix)


def _completion(pair: Any) -> Mapping[str, Any]:
    if isinstance(pair, Mapping):
        return pair
    if not is_sequence(pair) or len(pair) != 2:
        raise PplError("Give a list of (prompt, completion) pairs, each of two strings.")
    return {"prompt": pair[0], "completion": pair[1]}
