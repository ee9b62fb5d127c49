"""From documents to token ids, with the BOS rule applied and the scored tokens marked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ppl.core.protocols import LLAMA_CPP, LM_EVAL, Rules
from ppl.errors import PplError, option, warn
from ppl.inputs.documents import Document
from ppl.inputs.token_streams import Piece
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
    # For a piece of a stream: how many of `ids` lie before it and after it. They are read, and not scored.
    margins: tuple[int, int] | None = None


def tokenize_gradually(
    documents: Sequence[Document], tokenizer: ModelTokenizer, rules: Rules
) -> Iterator[tuple[list[Tokenized], bool]]:
    """The documents' ids, and whether they are whole. A long text at the end first comes as ever longer beginnings."""
    *earlier, last = documents
    is_long = last.kind == "text" and len(last.text) > LONG_TEXT_BYTES
    if not is_long or (encoder := _TextEncoder(tokenizer, rules)).own_bos_bytes(last):
        yield tokenize(documents, tokenizer, rules), True
        return
    tokenized = tokenize(earlier, tokenizer, rules)
    _check_guess(tokenizer.for_text, rules)
    is_markup = encoder.is_markup(last, 0)
    for encoded in tokenizer.for_text.encode_gradually(last.text, is_markup or rules.parses_special_tokens):
        is_whole = not len(encoded.ids) or encoded.ends[-1] == len(last.text)
        yield [*tokenized, _check_prefix(encoder.finish(last, encoded, is_markup))], bool(is_whole)


def tokenize(documents: Sequence[Document], tokenizer: ModelTokenizer, rules: Rules) -> list[Tokenized]:
    if any(document.text for document in documents):
        _check_guess(tokenizer.for_text, rules)
    # Documents of a kind are encoded in one call, which is much faster than a call for each.
    chats = [document.text for document in documents if document.text and document.kind == "chat"]
    markups = iter(tokenizer.for_text.encode(chats, parse_special=True) if chats else [])
    plain = [document for document in documents if document.text and document.kind != "chat"]
    texts = iter(_TextEncoder(tokenizer, rules).encode(plain) if plain else [])

    def tokenized(document: Document) -> Tokenized:
        if not document.size:
            return Tokenized(document, np.zeros(0, np.int32))
        if isinstance(document, Piece) and not document.is_whole:
            return _add_margins(document, tokenizer, rules)
        if document.ids is not None:
            given = Tokenized(document, document.ids, mask=document.mask, prefix=tokenizer.prefix)
            return _take_own_bos(given, tokenizer.bos, rules)
        if document.kind == "chat":
            literals = () if rules.parses_special_tokens else document.literals
            encoded = _encode_literals(document.text, next(markups), literals, tokenizer.for_text)
            return _take_own_bos(
                _mask_spans(document, tokenizer.for_text, encoded), tokenizer.for_text.bos, rules
            )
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


class _TextEncoder:
    """Tokenizes plain texts and completions under a run's rules."""

    def __init__(self, model_tokenizer: ModelTokenizer, rules: Rules) -> None:
        tokenizer = model_tokenizer.for_text
        self._tokenizer, self._rules, self._template_wrote = tokenizer, rules, model_tokenizer.is_markup
        usual = rules.bos_rule(takes_bos(tokenizer, rules))
        text_rule = "document" if usual == "never" and rules.scores_first_token else usual
        self._bos_rules = {"text": text_rule, "completion": usual}
        self._prefix, self._added = text_prefix(tokenizer, rules), added_tokens(tokenizer, rules)
        # A text that begins by spelling out the BOS has its prefix already, except to the tools that add one anyway.
        self._own_bos = None if rules.protocol.calls_tokenizer else tokenizer.spelling(tokenizer.bos)
        # lm-eval lets the tokenizer add nothing to a text that begins by spelling out the prefix token.
        self._bare_start = tokenizer.spelling(self._prefix) if rules.protocol is LM_EVAL else None

    def own_bos_bytes(self, document: Document) -> int:
        """The length of the BOS that the document spells out at its start, or 0."""
        bos = self._own_bos
        has_bos_rule = self._bos_rules[document.kind] != "never"
        return len(bos) if bos and has_bos_rule and document.text.startswith(bos) else 0

    def is_markup(self, document: Document, start: int) -> bool | None:
        """Whether the special tokens spelled from byte `start` on are markup. None if there is nothing to decide."""
        if self._rules.finds_markup and self._tokenizer.spelled_special.search(document.text, start):
            return self._template_wrote(document.text)
        return None

    def encode(self, documents: list[Document]) -> list[Tokenized]:
        starts = map(self.own_bos_bytes, documents)
        rows = [(it, start, self.is_markup(it, start)) for it, start in zip(documents, starts, strict=True)]
        plain = [document.text for document, start, is_markup in rows if not (start or is_markup)]
        markup = [document.text for document, start, is_markup in rows if is_markup and not start]
        encodings = iter(self._tokenizer.encode(plain, self._rules.parses_special_tokens))
        markups = iter(self._tokenizer.encode(markup, parse_special=True) if markup else [])
        return [
            self.finish(document, None if start else next(markups if is_markup else encodings), is_markup)
            for document, start, is_markup in rows
        ]

    def finish(self, document: Document, encoded: Encoded | None, is_markup: bool | None) -> Tokenized:
        """Apply the BOS rule and the mask to a text's ids. `encoded` is None if the text begins with its own BOS."""
        tokenizer, rules, rule = self._tokenizer, self._rules, self._bos_rules[document.kind]
        if encoded is None:
            start = self.own_bos_bytes(document)
            parses = is_markup or rules.parses_special_tokens
            spelled = () if parses else tokenizer.spelled_special.finditer(document.text, start)
            (whole,) = tokenizer.encode([document.text], parse_special=True)
            encoded = _encode_literals(document.text, whole, [match.start() for match in spelled], tokenizer)
            item = _take_own_bos(_mask_spans(document, tokenizer, encoded), tokenizer.bos, rules, rule)
        else:
            item = _mask_spans(document, tokenizer, encoded, rule, self._prefix)
            if any(self._added) and not (self._bare_start and document.text.startswith(self._bare_start)):
                item = _add_around(item, *self._added, are_scored=rules.protocol.calls_tokenizer)
        if document.ends_with_eos:
            item = _add_eos(item, tokenizer.hf.eos_token_id)
        if rule == "never" and item.mask is not None and len(item.mask) and item.mask[0]:
            item = replace(item, bos_rule="document")
        item.is_markup = is_markup
        return _repeat_last(item) if rules.reads_last_token and len(item.ids) else item


def _check_guess(tokenizer: TextTokenizer, rules: Rules) -> None:
    """Refuse a guessed pre-tokenizer, except under the protocol that is to give llama.cpp's perplexity."""
    if not tokenizer.is_guess:
        return
    problem = f'"{tokenizer.gguf_name}" does not say how its tokenizer cuts text into words'
    remedy = f"Name the original model's tokenizer with {option('tokenizer')}."
    if rules.protocol is not LLAMA_CPP:
        raise PplError(f"{problem}. {remedy}")
    warn(f"{problem}, so llama.cpp's guess is used. {remedy}")


def _encode_literals(
    text: bytes, whole: Encoded, literals: Sequence[int], tokenizer: TextTokenizer
) -> Encoded:
    """Encode the special tokens at the bytes in `literals` again, as text. `whole` has all of them as markup."""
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


def _mask_spans(
    document: Document,
    tokenizer: TextTokenizer,
    encoded: Encoded,
    bos_rule: str | None = None,
    prefix: int | None = None,
) -> Tokenized:
    """The document's ids, with a mask over its scored spans."""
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


def _add_around(item: Tokenized, before: list[int], after: list[int], are_scored: bool) -> Tokenized:
    """Put the tokenizer's own ids around the text. They have no bytes."""
    assert item.edges is not None
    ids = np.concatenate([before, item.ids, after], dtype=item.ids.dtype, casting="unsafe")
    edges = np.pad(item.edges, (len(before), len(after)), "edge")
    if are_scored:
        return replace(item, ids=ids, edges=edges)
    mask = np.pad(np.ones(len(item.ids), bool) if item.mask is None else item.mask, (len(before), 0))
    return replace(item, ids=ids, edges=edges, mask=mask, prefix_tail=len(before))


def _add_eos(item: Tokenized, eos: int) -> Tokenized:
    """Append the EOS as a scored token with no bytes."""
    item = _repeat_last(item)
    assert item.mask is not None
    item.ids[-1], item.mask[-1] = eos, True
    return item


def _repeat_last(item: Tokenized) -> Tokenized:
    """Append a copy of the last token, with no bytes. The model never reads the copy, so any id would do."""
    ids, edges, mask = (
        None if column is None else np.append(column, column[-1:])
        for column in (item.ids, item.edges, item.mask)
    )
    assert ids is not None
    return replace(item, ids=ids, edges=edges, mask=mask)


def _take_own_bos(item: Tokenized, bos: int | None, rules: Rules, rule: str | None = None) -> Tokenized:
    """Make a BOS that the document begins with its prefix. That settles the rule too, unless one is given."""
    has_bos = len(item.ids) > 0 and item.ids[0] == bos
    rule = rule or rules.bos_rule(has_bos)
    if not has_bos or rule == "never":
        return Tokenized(item.document, item.ids, item.edges, item.mask, rule, item.prefix)
    edges, mask = (None if column is None else column[1:] for column in (item.edges, item.mask))
    return Tokenized(item.document, item.ids[1:], edges, mask, rule, bos)


def _add_margins(piece: Piece, tokenizer: ModelTokenizer, rules: Rules) -> Tokenized:
    """Put enough of its stream around a piece that each of its tokens gets the window that it has in the stream.

    Windows repeat with the stride. So those of a stretch that starts at a multiple of the stride are the stream's,
    except near the stretch's two ends, which lie in the margins.
    """
    stream = piece.stream
    head = _take_own_bos(Tokenized(piece, stream.read(0, 1), prefix=tokenizer.prefix), tokenizer.bos, rules)
    # The first id of the stream is not counted if it has become the prefix.
    origin, stride, margin = 1 - len(head.ids), rules.stride_under(str(head.bos_rule)), 2 * rules.window
    start, stop = max(piece.start, origin), piece.start + len(piece.ids)
    first = origin + max(start - origin - margin, 0) // stride * stride
    before, after = stream.read(first, start), stream.read(stop, stop + margin)
    own, margins = piece.ids[start - piece.start :], (len(before), len(after))
    mask = np.pad(np.ones(len(own), bool), margins)
    return replace(head, ids=np.concatenate([before, own, after]), mask=mask, margins=margins)


def _check_prefix(item: Tokenized) -> Tokenized:
    if item.prefix is None and item.bos_rule not in (None, "never"):
        raise PplError(
            f"{item.document.name} needs a prefix token, but there is neither a BOS nor an EOS token to "
            f"serve as one. Give a tokenizer that has one, or use {option('bos', 'never')} and no empty prompt."
        )
    return item
