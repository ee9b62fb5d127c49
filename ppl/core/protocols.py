"""The scoring protocols, and the rules that one of them gives for a model and a user's options."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ppl.core import windows
from ppl.core.windows import Window
from ppl.errors import PplError, option

DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class Protocol:
    """One tool's way of cutting a text into windows."""

    name: str
    windows: Callable[[int, int, int, str], Iterator[Window]]
    # The model's context caps it. None means the whole context.
    default_window: int | None
    # The BOS rule for a tokenizer that adds a BOS by itself, and for one that does not.
    bos_if_added: str
    bos_otherwise: str = "never"
    # Whether documents are scored one by one, are joined, or must be a single one.
    text: Literal["each", "joined", "single"] = "each"
    least_window: int = 2
    least_chunks: int = 0
    # Whether "<s>" in a text is that special token, as the tool that we follow has it.
    parses_special_tokens: bool = False
    # Whether that tool calls the tokenizer with its defaults, and so scores the tokens that it adds to a text.
    calls_tokenizer: bool = False


SLIDING = Protocol("sliding", windows.sliding, DEFAULT_WINDOW, "window")
GPTQ = Protocol(
    "gptq",
    windows.gptq,
    DEFAULT_WINDOW,
    "document",
    text="joined",
    least_chunks=1,
    parses_special_tokens=True,
    calls_tokenizer=True,
)
LLAMA_CPP = Protocol(
    "llama.cpp", windows.llama_cpp, 512, "window", text="single", least_window=3, least_chunks=2
)
LM_EVAL = Protocol(
    "lm-eval", windows.lm_eval, None, "document", "document", parses_special_tokens=True, calls_tokenizer=True
)
TRAINER = Protocol("trainer", windows.trainer, None, "document", least_chunks=1, parses_special_tokens=True)
PROTOCOLS = {protocol.name: protocol for protocol in (SLIDING, GPTQ, LLAMA_CPP, LM_EVAL, TRAINER)}


@dataclass(frozen=True)
class Rules:
    """A protocol with its window and stride settled. `bos` may still be "auto"."""

    protocol: Protocol
    window: int
    stride: int
    bos: str
    # How a special token that a text spells out is read: "text", "parse", or None for the protocol's way.
    special_tokens: str | None = None
    # Whether a plain text gets the prefix token even where `bos` gives none, so that its first token is scored.
    scores_first_token: bool = False
    # Whether a text is followed by one more token, of no bytes, so that the model predicts past the text's end.
    reads_last_token: bool = False
    # The window of chats and completions, if it is longer than that of plain texts.
    prompted_window: int | None = None
    # Whether a text that the chat template wrote has its special tokens parsed.
    finds_markup: bool = False
    # Whether "auto" takes a BOS that only the chat template writes for one that the tokenizer adds.
    follows_template: bool = False

    @property
    def parses_special_tokens(self) -> bool:
        return self.special_tokens == "parse" if self.special_tokens else self.protocol.parses_special_tokens

    @property
    def overlaps(self) -> bool:
        return self.stride < self.window

    @property
    def changed_reading(self) -> str | None:
        """`special_tokens`, if it differs from the protocol's way."""
        return (
            None if self.parses_special_tokens == self.protocol.parses_special_tokens else self.special_tokens
        )

    @classmethod
    def settle(
        cls,
        name: str,
        window: int | None,
        stride: int | None,
        bos: str,
        context: int | None,
        special_tokens: str | None = None,
    ) -> "Rules":
        protocol, prompted_window = PROTOCOLS[name], None
        if window is None:
            window = min(filter(None, (protocol.default_window, context)), default=DEFAULT_WINDOW)
            if protocol is SLIDING and window != context:
                prompted_window = context or sys.maxsize
        if window < protocol.least_window:
            raise PplError(f"The {name} protocol needs a window of at least {protocol.least_window} tokens.")
        if protocol is not SLIDING and stride not in (None, window):
            raise PplError(
                f"A stride of {stride} contradicts the {name} protocol, which moves by a whole window. "
                f"Leave {option('stride')} out, or use the sliding protocol."
            )
        if stride is None:
            stride = window // 2 if protocol is SLIDING else window
        if stride > window:
            raise PplError(
                f"The stride ({stride}) is above the window ({window}), which would skip text. "
                f"Set {option('stride')} to at most {window}."
            )
        return cls(
            protocol,
            window,
            stride,
            bos,
            special_tokens,
            prompted_window=prompted_window,
            finds_markup=protocol is SLIDING and special_tokens is None,
            follows_template=protocol is SLIDING and bos == "auto",
        )

    @property
    def for_prompts(self) -> "Rules":
        """The rules of chats and completions. Their windows overlap by the same share."""
        window = self.prompted_window or self.window
        return replace(self, window=window, stride=self.stride * window // self.window)

    def bos_rule(self, has_bos: bool) -> str:
        """The rule for a document to which its tokenizer gives a BOS, or does not."""
        own = self.protocol.bos_if_added if has_bos else self.protocol.bos_otherwise
        if self.bos in ("auto", own):
            return own
        if self.protocol is not SLIDING:
            raise PplError(
                f"{option('bos', self.bos)} contradicts the {self.protocol.name} protocol, whose rule here is "
                f'"{own}". Leave it out, or use the sliding protocol.'
            )
        return self.bos

    def check_scores_all(self, need: str) -> None:
        """Refuse rules that leave tokens out even where "auto" gives a prefix token. `need` says why that matters."""
        if self.protocol not in (SLIDING, LM_EVAL):
            raise PplError(
                f"{need}, which the {self.protocol.name} protocol does not do. Use sliding or lm-eval."
            )
        # Windows that do not overlap cannot score their first token, unless each has the prefix.
        if self.protocol is SLIDING and (
            self.bos == "never" or (self.bos == "document" and not self.overlaps)
        ):
            raise PplError(f"{need}, which {option('bos', self.bos)} does not do here. Leave it out.")

    def windows(self, count: int, bos: str, prefix_length: int = 1) -> Iterator[Window]:
        length, needed = windows.sequence_length(count, bos), self.protocol.least_chunks * self.window
        remedy = "Use a longer text"
        if self.protocol is TRAINER:
            needed, remedy = needed + 1, f"Use {option('join', True)} to pack documents end to end,"
        if length < needed:
            raise PplError(
                f"The {self.protocol.name} protocol with a window of {self.window} needs {needed} tokens, "
                f"and the text has {length}. {remedy} or a smaller {option('window')}."
            )
        return self.protocol.windows(count, self.window, self.stride_under(bos, prefix_length), bos)

    def completion_windows(self, count: int, prompt: int, bos: str, prefix_length: int) -> Iterator[Window]:
        if self.protocol is not SLIDING:
            raise PplError(f"The {self.protocol.name} protocol has no prompts. Use the sliding protocol.")
        stride, reserved = self.stride_under(bos, prefix_length), prefix_length if bos == "window" else 1
        return windows.completion(count, prompt, self.window, stride, bos, reserved)

    def stride_under(self, bos: str, prefix_length: int = 1) -> int:
        """The stride under a BOS rule. A prefix in every window leaves less room for text."""
        if self.protocol is not SLIDING or bos != "window":
            return self.stride
        if self.window <= prefix_length:
            raise PplError(
                f"This tokenizer puts {prefix_length} tokens before a text. Use a larger {option('window')}."
            )
        return min(self.stride, self.window - prefix_length)
