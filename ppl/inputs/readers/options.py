"""The keywords of `ppl.read` that the readers need."""

from dataclasses import dataclass
from functools import cached_property
from string import Formatter

from ppl.errors import PplError, option
from ppl.inputs.shapes import CHAT_FIELDS

TOKEN_IDS = "input_ids"


@dataclass(frozen=True)
class ReadOptions:
    """How the user asked for the input to be read."""

    field: str | None
    id_field: str | None
    # Here and in `answer_field`, "" says that the rows have none.
    prompt_field: str | None
    chat: bool
    lines: bool
    encoding: str
    # None where the suffix is to decide.
    format: str | None
    # "parse", "text", or None where the user has not said.
    quotes: str | None
    prompt: str | None = None
    group_by: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    answer_field: str | None = None
    # Whether an ambiguous file is refused. Where a run's rows are read again, their checksums settle it.
    strict: bool = False

    @cached_property
    def prompt_parts(self) -> tuple[tuple[str, str | None], ...]:
        """The prompt's template, as pieces of fixed text, each with the field that follows it."""
        if self.prompt is None:
            return (("", self.prompt_field),) if self.prompt_field else ()
        try:
            parts = list(Formatter().parse(self.prompt))
        except ValueError:
            parts = []
        if not any(name for _, name, _, _ in parts) or any(
            name == "" or spec or conversion for _, name, spec, conversion in parts
        ):
            raise PplError(
                f"{option('prompt')} must name fields in braces, as in {{instruction}}. "
                "Write a brace of its own twice: {{ or }}."
            )
        return tuple((text, name) for text, name, _, _ in parts)

    @property
    def quote_character(self) -> str | None:
        return None if self.quotes == "text" else '"'

    @property
    def document_fields(self) -> tuple[str, ...]:
        """The names that the field to score may have, best first."""
        if self.choices:
            return self.choices[:1]
        if self.field is not None:
            return (self.field,)
        # In rows with a prompt and a completion, "text" usually holds both of them joined.
        if self.prompt is not None:
            return ("completion", "output", "response", "chosen", "text")
        if self.prompt_field:
            return ("completion", "text", "chosen")
        return (*CHAT_FIELDS, "completion", "chosen") if self.chat else ("text", TOKEN_IDS)
