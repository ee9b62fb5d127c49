"""From documents to token ids, with the BOS rule applied and the scored tokens marked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ppl.core.protocols import LLAMA_CPP, LM_EVAL, Rules
from ppl.errors import PplError, option, warn
from ppl.inputs.documents import Document
from ppl.tokenizing.loading import ModelTokenizer
from ppl.tokenizing.pieces import Encoded
from ppl.tokenizing.tokenizer import LONG_TEXT_BYTES, TextTokenizer

_FIRST_EDGE = np.zeros(1, np.int32)


@dataclass(slots=True)
class Tokenized:
    """One document's token ids, which leave out the prefix token."""

    document: Document
    ids: np.ndarray
    # The byte at which each token starts, and then the last one's end. None for a document of ids.
    edges: np.ndarray | None = None
    # Which tokens are scored. None means all that the protocol scores.
    mask: np.ndarray | None = None
    # The BOS rule that applies. An empty document has none.
    bos_rule: str | None = None
    prefix: int | None = None
    # Some tokenizers put several tokens before a text. The first is the prefix; these many more begin `ids`.
    prefix_tail: int = 0
    # If a text spells out special tokens and no option says how to read them: whether they were taken for markup.
    is_markup: bool | None = None


def tokenize_gradually(
    documents: Sequence[Document], tokenizer: ModelTokenizer, rules: Rules
) -> Iterator[tuple[list[Tokenized], bool]]:
    """The documents' ids, and whether they are whole. A long text at the end first comes as ever longer beginnings."""
    *earlier, last = documents
    is_long = last.kind == "text" and len(last.text) > LONG_TEXT_BYTES
    if not is_long or (settled := _TextRules.of(tokenizer.loaded, rules)).own_bos_bytes(last):
        yield tokenize(documents, tokenizer, rules), True
        return
    text_tokenizer, tokenized = tokenizer.loaded, tokenize(earlier, tokenizer, rules)
    _check_guess(text_tokenizer, rules)
    is_markup = _is_markup(last, 0, tokenizer, rules)
    for encoded in text_tokenizer.encode_gradually(last.text, is_markup or rules.parses_special_tokens):
        is_whole = not len(encoded.ids) or encoded.ends[-1] == len(last.text)
        yield (
            [*tokenized, _check_prefix(_text(last, encoded, text_tokenizer, settled, is_markup))],
            bool(is_whole),
        )


def tokenize(documents: Sequence[Document], tokenizer: ModelTokenizer, rules: Rules) -> list[Tokenized]:
    if any(document.text for document in documents):
        _check_guess(tokenizer.loaded, rules)
    # Documents of a kind are encoded in one call, which is much faster than a call for each.
    chats = [document.text for document in documents if document.text and document.kind == "chat"]
    markups = iter(tokenizer.loaded.encode(chats, parse_special=True) if chats else [])
    plain = [document for document in documents if document.text and document.kind != "chat"]
    texts = iter(_texts(plain, tokenizer, rules) if plain else [])

    def tokenized(document: Document) -> Tokenized:
        if not document.size:
            return Tokenized(document, np.zeros(0, np.int32))
        if document.ids is not None:
            given = Tokenized(document, document.ids, mask=document.mask, prefix=tokenizer.prefix)
            return _with_own_bos(given, tokenizer.bos, rules)
        if document.kind == "chat":
            text_tokenizer, literals = (
                tokenizer.loaded,
                () if rules.parses_special_tokens else document.literals,
            )
            encoded = _with_literals(document.text, next(markups), literals, text_tokenizer)
            return _with_own_bos(_marked(document, text_tokenizer, encoded), text_tokenizer.bos, rules)
        return next(texts)

    return [_check_prefix(tokenized(document)) for document in documents]


def takes_bos(tokenizer: TextTokenizer, rules: Rules) -> bool:
    """Whether the model expects a BOS before a plain text."""
    return tokenizer.adds_bos or (rules.follows_template and tokenizer.has_bos_in_template)


def text_prefix(tokenizer: TextTokenizer, rules: Rules) -> int | None:
    """The prefix token of a text. lm-eval goes by the tokenizer's names, and not by what it puts first."""
    if rules.protocol is not LM_EVAL:
        return tokenizer.prefix
    named = tokenizer.hf
    return named.eos_token_id if named.bos_token_id is None else named.bos_token_id


def added_tokens(tokenizer: TextTokenizer, rules: Rules) -> tuple[list[int], list[int]]:
    """The tokenizer's own ids that go between the prefix and a text, and those that go after the text."""
    before, after = ([], []) if rules.bos == "never" else tokenizer.added
    # lm-eval puts its prefix token in front of the tokenizer's own BOS.
    return before[rules.protocol is not LM_EVAL :], after if rules.protocol.calls_tokenizer else []


@dataclass(frozen=True)
class _TextRules:
    """What the rules mean for the texts and completions of one tokenizer."""

    rules: Rules
    # By the kind of document.
    bos_rules: dict[str, str]
    prefix: int | None
    added: tuple[list[int], list[int]]
    # A text that begins by spelling out the BOS has its prefix already, except to the tools that add one anyway.
    own_bos: bytes | None
    # lm-eval lets the tokenizer add nothing to a text that begins by spelling out the prefix token.
    bare_start: bytes | None

    @classmethod
    def of(cls, tokenizer: TextTokenizer, rules: Rules) -> "_TextRules":
        usual, prefix = rules.bos_rule(takes_bos(tokenizer, rules)), text_prefix(tokenizer, rules)
        text_rule = "document" if usual == "never" and rules.scores_first_token else usual
        return cls(
            rules,
            {"text": text_rule, "completion": usual},
            prefix,
            added_tokens(tokenizer, rules),
            None if rules.protocol.calls_tokenizer else tokenizer.spelling(tokenizer.bos),
            tokenizer.spelling(prefix) if rules.protocol is LM_EVAL else None,
        )

    def own_bos_bytes(self, document: Document) -> int:
        if (
            self.own_bos
            and self.bos_rules[document.kind] != "never"
            and document.text.startswith(self.own_bos)
        ):
            return len(self.own_bos)
        return 0


def _texts(documents: list[Document], tokenizer: ModelTokenizer, rules: Rules) -> list[Tokenized]:
    text_tokenizer = tokenizer.loaded
    settled = _TextRules.of(text_tokenizer, rules)
    starts = [settled.own_bos_bytes(document) for document in documents]
    readings = [_is_markup(it, start, tokenizer, rules) for it, start in zip(documents, starts, strict=True)]
    rows = list(zip(documents, starts, readings, strict=True))
    plain = [document.text for document, start, is_markup in rows if not (start or is_markup)]
    markup = [document.text for document, start, is_markup in rows if is_markup and not start]
    encodings = iter(text_tokenizer.encode(plain, rules.parses_special_tokens))
    markups = iter(text_tokenizer.encode(markup, parse_special=True) if markup else [])
    return [
        _text(
            document,
            None if start else next(markups if is_markup else encodings),
            text_tokenizer,
            settled,
            is_markup,
        )
        for document, start, is_markup in rows
    ]


def _is_markup(document: Document, start: int, tokenizer: ModelTokenizer, rules: Rules) -> bool | None:
    """None if there is nothing to decide. Any BOS of the text's own ends at `start`."""
    if rules.finds_markup and tokenizer.loaded.spelled_special.search(document.text, start):
        return tokenizer.is_markup(document.text)
    return None


def _text(
    document: Document,
    encoded: Encoded | None,
    tokenizer: TextTokenizer,
    settled: _TextRules,
    is_markup: bool | None,
) -> Tokenized:
    """`encoded` is None if the text begins with its own BOS."""
    rules, rule = settled.rules, settled.bos_rules[document.kind]
    if encoded is None:
        start = settled.own_bos_bytes(document)
        parses = is_markup or rules.parses_special_tokens
        spelled = () if parses else tokenizer.spelled_special.finditer(document.text, start)
        (whole,) = tokenizer.encode([document.text], parse_special=True)
        encoded = _with_literals(document.text, whole, [match.start() for match in spelled], tokenizer)
        item = _with_own_bos(_marked(document, tokenizer, encoded), tokenizer.bos, rules, rule)
    else:
        item = _marked(document, tokenizer, encoded, rule, settled.prefix)
        if any(settled.added) and not (settled.bare_start and document.text.startswith(settled.bare_start)):
            item = _with_added(item, *settled.added, are_scored=rules.protocol.calls_tokenizer)
    if rule == "never" and item.mask is not None and len(item.mask) and item.mask[0]:
        item = replace(item, bos_rule="document")
    item.is_markup = is_markup
    return _with_last_repeated(item) if rules.reads_last_token and len(item.ids) else item


def _check_guess(tokenizer: TextTokenizer, rules: Rules) -> None:
    """Only the protocol that is to give llama.cpp's figure may use llama.cpp's guess."""
    if not tokenizer.is_guess:
        return
    problem = f'"{tokenizer.gguf_name}" does not say how its tokenizer cuts text into words'
    remedy = f"Name the original model's tokenizer with {option('tokenizer')}."
    if rules.protocol is not LLAMA_CPP:
        raise PplError(f"{problem}. {remedy}")
    warn(f"{problem}, so llama.cpp's guess is used. {remedy}")


def _with_literals(text: bytes, whole: Encoded, literals: Sequence[int], tokenizer: TextTokenizer) -> Encoded:
    """`whole` has every special token in the text as markup. Those at the bytes in `literals` become text."""
    if not literals:
        return whole
    # Each stretch between two tokens of markup is encoded again, as text, if it holds a literal.
    edges = np.concatenate([[0], whole.ends])
    literal = np.diff(np.searchsorted(literals, edges)) > 0
    markup = np.flatnonzero(np.isin(whole.ids, list(tokenizer.special_tokens)) & ~literal)
    parts = []
    for start, stop in pairwise(sorted({0, *markup, *(markup + 1), len(whole.ids)})):
        part = Encoded(whole.ids[start:stop], whole.ends[start:stop] - edges[start])
        if literal[start:stop].any():
            stretch = text[edges[start] : edges[stop]]
            part = tokenizer.encode_after_special(stretch) if start else tokenizer.encode([stretch])[0]
        parts.append((part.ids, part.ends + edges[start]))
    return Encoded(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _marked(
    document: Document,
    tokenizer: TextTokenizer,
    encoded: Encoded,
    bos_rule: str | None = None,
    prefix: int | None = None,
) -> Tokenized:
    """With a mask over the document's spans."""
    mask = None
    if document.kind != "text":
        mask = np.zeros(len(encoded.ids), bool)
        for span in document.spans:
            start, stop = (tokenizer.tokens_before(document.text, encoded, at) for at in span)
            mask[start:stop] = True
    edges = np.concatenate((_FIRST_EDGE, encoded.ends))
    return Tokenized(
        document, encoded.ids, edges, mask, bos_rule, tokenizer.prefix if prefix is None else prefix
    )


def _with_added(item: Tokenized, before: list[int], after: list[int], are_scored: bool) -> Tokenized:
    """With the tokenizer's own ids around the text. They have no bytes."""
    assert item.edges is not None
    ids = np.concatenate([before, item.ids, after], dtype=item.ids.dtype, casting="unsafe")
    edges = np.pad(item.edges, (len(before), len(after)), "edge")
    if are_scored:
        return replace(item, ids=ids, edges=edges)
    mask = np.pad(np.ones(len(item.ids), bool) if item.mask is None else item.mask, (len(before), 0))
    return replace(item, ids=ids, edges=edges, mask=mask, prefix_tail=len(before))


def _with_last_repeated(item: Tokenized) -> Tokenized:
    """The model never reads the copy, so any id would do. It has no bytes, and is scored if the last token is."""
    ids, edges, mask = (
        None if column is None else np.append(column, column[-1:])
        for column in (item.ids, item.edges, item.mask)
    )
    assert ids is not None
    return replace(item, ids=ids, edges=edges, mask=mask)


def _with_own_bos(item: Tokenized, bos: int | None, rules: Rules, rule: str | None = None) -> Tokenized:
    """A BOS that the document begins with serves as the prefix. It settles the rule too, unless one is given."""
    has_bos = len(item.ids) > 0 and item.ids[0] == bos
    rule = rule or rules.bos_rule(has_bos)
    if not has_bos or rule == "never":
        return Tokenized(item.document, item.ids, item.edges, item.mask, rule, item.prefix)
    edges, mask = (None if column is None else column[1:] for column in (item.edges, item.mask))
    return Tokenized(item.document, item.ids[1:], edges, mask, rule, bos)


def _check_prefix(item: Tokenized) -> Tokenized:
    if item.prefix is None and item.bos_rule not in (None, "never"):
        raise PplError(
            f"{item.document.name} needs a prefix token, but there is neither a BOS nor an EOS token to "
            f"serve as one. Give a tokenizer that has one, or use {option('bos', 'never')} and no empty prompt."
        )
    return item
