"""The keywords of `ppl.read` that the readers need."""

from dataclasses import dataclass

TOKEN_IDS = "input_ids"


@dataclass(frozen=True)
class ReadOptions:
    """How the user asked for the input to be read."""

    field: str | None
    id_field: str | None
    prompt_field: str | None
    chat: bool
    lines: bool
    encoding: str
    # None where the suffix is to decide.
    format: str | None
    # "parse", "text", or None where the user has not said.
    quotes: str | None

    @property
    def quote_character(self) -> str | None:
        return None if self.quotes == "text" else '"'

    @property
    def document_fields(self) -> tuple[str, ...]:
        """The names that the field to score may have, best first."""
        if self.field is not None:
            return (self.field,)
        if self.chat:
            return ("messages",)
        # In rows with a prompt and a completion, "text" usually holds both of them joined.
        return ("text", TOKEN_IDS) if self.prompt_field is None else ("completion", "text")
