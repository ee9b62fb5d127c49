"""Load a model once, and score as often as needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ppl.analysis import transcript
from ppl.analysis.accumulators import IsGreedy, Metric
from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.analysis.metrics import list_refusals, make_metrics
from ppl.api.choosing import add_reference, choose
from ppl.api.loading import load
from ppl.api.references import new_reference
from ppl.api.running import Location, Outputs, score_one
from ppl.api.specs import ModelSpec
from ppl.api.word_scores import word_scores
from ppl.core.options import Options, parse_min_k
from ppl.errors import PplError, option, record_warnings, recorded_warnings, recording_warnings
from ppl.inputs.documents import is_sequence
from ppl.inputs.ledger import WHOLE
from ppl.inputs.rows import Source, as_source, hold_rows
from ppl.pipeline import evaluate, evaluate_in_order, start_jobs
from ppl.report.outputs import check_outputs
from ppl.results.choices import Choices
from ppl.results.corpus import Result
from ppl.results.documents import CompletionScore, DocumentScore
from ppl.results.tokens import TokenScores, WordScore
from ppl.scoring.run import Run
from ppl.storage.overwriting import run_names

T = TypeVar("T")


class Scorer:
    """A loaded model, from a hub name, a folder or a live model. docs/python.md lists the options."""

    def __init__(
        self, model: Any, tokenizer: Any = None, *, min_k: float | None = None, **options: Any
    ) -> None:
        self.options, self._min_k = Options.parse(options), parse_min_k(min_k)
        self._spec = ModelSpec(model, tokenizer, self.options)
        with recording_warnings():
            self.run = Run.of([load(model, tokenizer, self.options)], self.options)
            self._load_warnings = recorded_warnings()
        (self.engine,) = self.run.engines

    @recording_warnings()
    def score(
        self,
        texts: Any,
        *,
        out: Location | None = None,
        save_tokens: bool = False,
        html: Location | None = None,
        by_position: bool = False,
        save_reference: bool = False,
        metrics: str | Sequence[str] | None = None,
    ) -> Result:
        """Score the whole corpus. `out` is a folder to save and resume in, and `html` is a page to write."""
        record_warnings(self._load_warnings)
        out = check_outputs(texts, out, run_names(save_reference, out), html)
        outputs = Outputs(out, save_tokens, html, by_position, make_metrics(metrics, self._min_k))
        if save_reference and out is not None:
            texts = hold_rows(texts)
            outputs = replace(outputs, reference=new_reference(self.run, texts, out, self.options))
        elif out is not None:
            # Imported late, like the folder's store.
            from ppl.api.growing import score_into_folder

            return score_into_folder(self.run, as_source(texts), self.options, outputs)
        return score_one(self.run, texts, self.options, outputs)

    def documents(self, texts: Any, *, metrics: str | Sequence[str] | None = None) -> Iterator[DocumentScore]:
        """Each document's score, lazily and in input order. `metrics` are any of "min-k", "min-k++" and "zlib"."""
        for index, score in self._documents(texts, _document_scores, make_metrics(metrics, self._min_k)):
            yield score if score.index == index else replace(score, index=index)

    def completions(self, pairs: Iterable[Any]) -> Iterator[CompletionScore]:
        """The score of each (prompt, completion)'s completion alone, lazily and in input order."""
        rows = pairs if isinstance(pairs, Source) else map(_completion, pairs)
        for _, score in self._documents(rows, _completion_scores, [IsGreedy()]):
            yield score

    @recording_warnings()
    def choose(
        self, items: Any, *, separator: str | None = None, chat: bool = False, reference: Any = None
    ) -> Choices:
        """Accuracy on items such as {"prompt": ..., "choices": [...], "answer": 0}.

        `separator` goes before each choice. `chat` makes the prompt a user's turn, and each choice the assistant's.
        With a `reference` model, choices are ranked by their log-probability less the reference's.
        """
        record_warnings(self._load_warnings)
        run = self.run if reference is None else add_reference(self.run, self._spec, reference)
        return replace(choose(run, self.options, items, separator, chat), warnings=recorded_warnings())

    @recording_warnings()
    def tokens(self, text: Any) -> TokenScores:
        """Score one document, token by token."""
        record_warnings(self._load_warnings)
        tables = []
        with start_jobs(self.run.corpus(text), [self.run], progress=self.options.progress) as (job,):
            for table in evaluate(job, documents=DocumentBuffer(1, columns=transcript.COLUMNS)):
                tables.append(table)
                if job.totals.counts[WHOLE].documents > 1:
                    raise PplError(
                        "Tokens are shown for one document, and there are more. "
                        f"Give one text, or use {option('join', True)}."
                    )
        job.totals.warn_of_reading()
        result = job.totals.result().with_warnings(recorded_warnings())
        ((_, document, tokens),) = tables[0].with_tokens()
        return TokenScores(transcript.token_scores(self.run, document, tokens), result)

    def words(self, texts: Any, *, bow_correction: bool = False) -> Iterator[WordScore]:
        """Each word's log-probability, lazily and in input order. docs/words.md explains the correction."""
        return word_scores(self.run, self.options, texts, bow_correction)

    def _documents(
        self,
        texts: Any,
        convert: Callable[[DocumentTable], Iterable[tuple[int, T]]],
        metrics: Sequence[Metric] = (),
    ) -> Iterator[tuple[int, T]]:
        options, corpus = self.options, self.run.corpus(texts, refusals=list_refusals(metrics))
        with start_jobs(corpus, [self.run], options.distributed, options.progress) as (job,):
            yield from evaluate_in_order(job, DocumentBuffer(1, metrics), convert)
        job.totals.warn()


def perplexity(
    model: Any,
    texts: Any,
    *,
    tokenizer: Any = None,
    out: Location | None = None,
    save_tokens: bool = False,
    html: Location | None = None,
    by_position: bool = False,
    save_reference: bool = False,
    metrics: str | Sequence[str] | None = None,
    **options: Any,
) -> Result:
    """Score `texts`, one string or an iterable of documents, with a model that is loaded for this call."""
    check_outputs(texts, out, run_names(save_reference, out), html)
    scorer = Scorer(model, tokenizer, **options)
    return scorer.score(
        texts,
        out=out,
        save_tokens=save_tokens,
        html=html,
        by_position=by_position,
        save_reference=save_reference,
        metrics=metrics,
    )


def _document_scores(table: DocumentTable) -> Iterator[tuple[int, DocumentScore]]:
    for at, document in enumerate(table.documents):
        nll, tokens = float(table.nll[at, 0]), int(table.tokens[at, 0])
        own = {name: float(column[at, 0]) if tokens else None for name, column in table.metrics.items()}
        yield document.index, DocumentScore(document.index, nll, tokens, document.id, own)


def _completion_scores(table: DocumentTable) -> Iterator[tuple[int, CompletionScore]]:
    columns = table.documents, table.nll, table.tokens, table.metrics[IsGreedy.name]
    for document, (nll,), (tokens,), (is_greedy,) in zip(*columns, strict=True):
        yield document.index, CompletionScore(0.0 - float(nll), int(tokens), is_greedy=bool(is_greedy != 0))


def _completion(pair: Any) -> Mapping[str, Any]:
    if isinstance(pair, Mapping):
        return pair
    if not is_sequence(pair) or len(pair) != 2:
        raise PplError("Give a list of (prompt, completion) pairs, each of two strings.")
    return {"prompt": pair[0], "completion": pair[1]}
