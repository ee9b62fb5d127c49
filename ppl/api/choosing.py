"""Multiple choice: each choice is scored as a completion, and an item's scores are put together."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.core.options import Options
from ppl.errors import BadRowError, PplError, option
from ppl.inputs.chats import Chat
from ppl.inputs.documents import Document
from ppl.inputs.groups import MOST_GROUPS, name_groups, too_many_groups_error
from ppl.inputs.items import (
    NOT_AN_ITEM,
    AnswerPastEndError,
    read_item,
)
from ppl.inputs.layout import standardize_row
from ppl.inputs.rows import Row, Source, as_source
from ppl.inputs.shapes import Kind, Mode, find_python_shape, make_documents
from ppl.pipeline import evaluate, start_jobs
from ppl.results.choices import Choices, ItemScore
from ppl.scoring.run import Run


def choose(run: Run, options: Options, items: Any, separator: str | None, chat: bool) -> Choices:
    if hasattr(items, "columns"):
        raise PplError(
            f'items is a whole {type(items).__name__}. Pass its rows, such as data.to_dict("records").'
        )
    is_one_item = isinstance(items, Mapping) and find_python_shape(items, Mode.PYTHON_ITEM)
    source = as_source([items] if is_one_item else items)
    if source.join or run.rules.protocol.text != "each":
        raise PplError(
            f"Each choice is scored by itself. Leave out {option('join')} and {option('protocol')}."
        )
    scores = _Items(run, source, separator, chat)
    corpus = run.corpus(replace(source, rows=scores.rows, group_by=()), has_items=True)
    with start_jobs(corpus, [run], options.distributed, options.progress) as (job,):
        for table in evaluate(job, documents=DocumentBuffer(1)):
            scores.add_documents(table)
    result = job.totals.result()
    job.totals.warn_of_reading()
    whole = Choices(scores.done, result.signature, result.model, result.skipped_rows, result.cut_documents)
    groups = {
        name: {value: Choices(own, result.signature, result.model) for value, own in sorted(members.items())}
        for name, members in scores.groups.items()
    }
    return replace(whole, groups=groups)


class _Items:
    """Hands out a document for each choice, and takes their sums back in the same order."""

    def __init__(self, run: Run, source: Source, separator: str | None, chat: bool) -> None:
        self._run, self._source, self._separator, self._chat = run, source, separator, chat
        self._waiting: deque[tuple[ItemScore, tuple[str, ...]]] = deque()
        self._logprobs: list[float] = []
        self.done: list[ItemScore] = []
        self.groups: dict[str, dict[str, list[ItemScore]]] = {
            name: defaultdict(list) for name in source.group_by
        }

    def rows(self) -> Iterator[Row]:
        documents, past_end, has_answer_0 = 0, None, False
        for index, row in enumerate(self._source.rows()):
            try:
                if isinstance(row.content, BadRowError):
                    raise row.content
                kind, content = standardize_row(row, Mode.PYTHON_ITEM)
                if kind != "item":
                    raise BadRowError(NOT_AN_ITEM)
                item = read_item(content, self._separator, self._chat)
                contents: list[Any] = [
                    self._make_document(item.kind, each, documents + at, row.id)
                    for at, each in enumerate(item.rows)
                ]
            except BadRowError as error:
                contents = [error]
                if isinstance(error, AnswerPastEndError):
                    past_end = past_end or f"{row.where}: {error}"
            else:
                score = ItemScore(index, (), item.bytes, item.answer, row.id)
                self._waiting.append((score, name_groups(row, self._source.group_by)))
                has_answer_0 |= item.answer == 0
            documents += len(contents)
            yield from (Row(content, row.place, row.id) for content in contents)
        if past_end and not has_answer_0:
            # Skipping such rows would keep all the others, each with the wrong choice as its answer.
            raise PplError(f"{past_end} No answer is 0, so this row is not skipped.")

    def _make_document(self, kind: Kind, content: dict[str, Any], index: int, id: str | None) -> Document:
        found = make_documents(kind, content, index, id, self._source.chats)
        document = (
            self._run.tokenizer.chat_document(index, found, id) if isinstance(found, Chat) else found[0]
        )
        if not document.spans:
            raise BadRowError("a choice has no turn of the assistant's to score.")
        return document

    def add_documents(self, sums: DocumentTable) -> None:
        for document, (nll,), (tokens,) in zip(sums.documents, sums.nll, sums.tokens, strict=True):
            if not tokens:
                raise PplError(
                    f"{document.origin.place}: the tokenizer makes no token of one choice. Remove it."
                )
            self._logprobs.append(0.0 - float(nll))
            if len(self._logprobs) == len(self._waiting[0][0].bytes):
                self._finish(*self._waiting.popleft())

    def _finish(self, score: ItemScore, values: tuple[str, ...]) -> None:
        self.done.append(replace(score, logprobs=tuple(self._logprobs)))
        self._logprobs.clear()
        for (name, members), value in zip(self.groups.items(), values, strict=True):
            members[value].append(self.done[-1])
            if len(members) > MOST_GROUPS:
                raise too_many_groups_error(name)
