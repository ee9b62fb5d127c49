"""Multiple choice: each choice is scored as a completion, and an item's scores are put together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ppl.analysis.documents import DocumentBuffer, DocumentTable
from ppl.api.pairs import find_live_adapter, load_pair
from ppl.api.specs import ModelSpec
from ppl.checkpoints.locating import is_name
from ppl.core.options import Options
from ppl.errors import BadRowError, PplError, option
from ppl.inputs.chats import BESIDE_CHAT, Chat, ChatReading, warn_of_chat_fields
from ppl.inputs.documents import Document, utf8
from ppl.inputs.item_fields import NOT_AN_ITEM
from ppl.inputs.items import Choice, Item, list_choices
from ppl.inputs.matching import is_one_item
from ppl.inputs.rows import Row, as_source
from ppl.inputs.shapes import make_documents
from ppl.model.resident import ResidentEngine
from ppl.pipeline import evaluate_in_order, start_jobs
from ppl.results.choices import Choices, ItemScore
from ppl.scoring.run import Run
from ppl.storage.manifest import is_saved_run
from ppl.tokenizing.matching import have_same_vocabulary


def choose(run: Run, options: Options, items: Any, separator: str | None, chat: bool) -> Choices:
    """Score the items. If the run has a second model, that is the reference."""
    if hasattr(items, "columns"):
        raise PplError(
            f'items is a whole {type(items).__name__}. Pass its rows, such as data.to_dict("records").'
        )
    source = as_source([items] if is_one_item(items) else items)
    if source.join or run.rules.protocol.text != "each":
        raise PplError(
            f"Each choice is scored by itself. Leave out {option('join')} and {option('protocol')}."
        )
    expand = partial(_make_documents, run, source.chats, separator, chat)
    corpus = run.corpus(source, expand=expand)
    with start_jobs(corpus, [run], options.distributed, options.progress) as (job,):
        found = evaluate_in_order(job, DocumentBuffer(len(run.models)), _collect_items, counts="rows")
        scored, has_chats = [], False
        for row, (item, values, is_chat) in found:
            scored.append((replace(item, index=row), values))
            has_chats |= is_chat
    result = job.totals.result()
    if not scored:
        raise PplError(f"This job has no item, since there are too few. Give {option('shard')} fewer jobs.")
    job.totals.warn_of_reading()
    reference = run.engines[1].info.name if len(run.engines) > 1 else None
    summarize = partial(Choices, signature=result.signature, model=result.model, reference=reference)
    groups = {}
    for at, name in enumerate(source.group_by):
        members = defaultdict(list)
        for item, values in scored:
            members[values[at]].append(item)
        groups[name] = {value: summarize(own) for value, own in sorted(members.items())}
    return summarize(
        [item for item, _ in scored],
        skipped_rows=result.skipped_rows,
        cut_documents=result.cut_documents,
        groups=groups,
        fields={role: name for role, name in result.fields.items() if has_chats or role not in BESIDE_CHAT},
    )


def add_reference(run: Run, spec: ModelSpec, reference: Any) -> Run:
    """Add a reference to the run of the model that `spec` names. As in TRL, it reads that model's token ids."""
    if is_name(reference) and is_saved_run(reference):
        raise PplError(f'"{reference}" is a saved run. Give {option("reference")} the model itself.')
    (own,) = run.models
    options = replace(spec.options, revision=None)
    other = ModelSpec(reference, None, options).for_its_kind().in_dtype(own.engine.info.dtype)
    if find_live_adapter(spec, [other]):
        raise PplError(
            "The reference's adapter has been put into this scorer's model, so both would run with it. "
            f"Make the scorer of the PEFT model, and give its base to {option('reference')}."
        )
    if spec.is_saved_adapter or not is_name(spec.model):
        # As a pair, an adapter and its base share their weights. The adapter is loaded already.
        module: Any = own.engine.module if isinstance(own.engine, ResidentEngine) else None
        spec = replace(
            spec, load_weights=lambda *_: module, options=replace(spec.options, dtype=other.options.dtype)
        )
        loaded, _ = load_pair(other, spec)
    else:
        loaded = other.load(beside=own)
    theirs = loaded.tokenizer.for_text_if_any
    if theirs and not have_same_vocabulary(own.tokenizer.for_text, theirs):
        raise PplError(
            f"{loaded.engine.info.name} has another vocabulary than {own.engine.info.name}, so the two cannot score "
            f"the same tokens. Give {option('reference')} the model that the tuning started from."
        )
    return Run.of([own, replace(loaded, own_tokenizer=None)], spec.options)


def _make_documents(
    run: Run, reading: ChatReading, separator: str | None, chat: bool, row: Row, index: int
) -> list[Document]:
    """Make a document of each choice. Each carries all that its item's score needs besides the losses."""
    item = row.content
    if not isinstance(item, Item):
        raise BadRowError(NOT_AN_ITEM)
    has_reference = len(run.models) > 1
    separator = item.separator if separator is None else separator
    if separator is None and item.is_pair and has_reference:
        # The reward is that of the text on which TRL trained.
        separator = ""
    choices = list_choices(item, separator, chat)
    if isinstance(choices[0].completion, str):
        warn_of_chat_fields(item.extras, choices[0].prompt)
    score = ItemScore(
        index=0,
        logprobs=(),
        bytes=tuple(len(utf8(choice.text)) for choice in choices),
        answer=item.right[0],
        id=row.id,
        characters=tuple(len(choice.text) for choice in choices),
        also_right=item.right[1:],
        loses_ties=has_reference or item.answer_field is None,
    )
    return [
        replace(_make_document(run, reading, item, choice, at, row.id), item=score)
        for at, choice in enumerate(choices, index)
    ]


def _make_document(
    run: Run, reading: ChatReading, item: Item, choice: Choice, index: int, id: str | None
) -> Document:
    is_text = isinstance(choice.completion, str)
    eos = run.tokenizer.for_text.hf.eos_token if is_text and item.is_pair else None
    completion = choice.completion.removesuffix(eos) if eos else choice.completion
    content = {"prompt": choice.prompt, "completion": completion, **item.extras}
    found = make_documents("completion" if is_text else "reply", content, index, id, reading)
    document = run.tokenizer.chat_document(index, found, id) if isinstance(found, Chat) else found[0]
    if not document.spans:
        raise BadRowError("a choice has no turn of the assistant's to score.")
    # Of an empty answer in a preference pair, the end is still scored.
    if not (choice.text or (item.is_pair and choice.prompt and (eos or not is_text))):
        raise BadRowError("a choice is empty, so nothing could be likelier.")
    return replace(document, ends_with_eos=True) if eos else document


def _collect_items(table: DocumentTable) -> Iterator[tuple[int, tuple[ItemScore, tuple[str, ...], bool]]]:
    """Each item's row, score and groups, and whether it is a chat. Its choices are neighbouring documents."""
    logprobs = []
    for document, own, tokens in zip(table.documents, (0.0 - table.nll).tolist(), table.tokens, strict=True):
        if not tokens[0]:
            raise PplError(f"{document.origin.place}: the tokenizer makes no token of one choice. Remove it.")
        assert document.item is not None
        logprobs.append(own)
        if len(logprobs) == len(document.item.bytes):
            model, *reference = zip(*logprobs, strict=True)
            item = replace(document.item, logprobs=model, reference_logprobs=next(iter(reference), None))
            yield document.origin.row, (item, document.origin.groups, document.kind == "chat")
            logprobs = []
