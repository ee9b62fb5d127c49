"""The keywords of `ppl.read` that the readers need."""

from dataclasses import dataclass
from functools import cached_property
from string import Formatter

from ppl.errors import PplError, option

# A prompt's template, as pieces of fixed text, each with the field that follows it.
Template = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True)
class ReadOptions:
    """How the user asked for the input to be read."""

    field: str | None = None
    id_field: str | None = None
    # Here and in `answer_field`, "" says that the rows have none.
    prompt_field: str | None = None
    chat: bool = False
    lines: bool = False
    encoding: str = "UTF-8"
    # None where the suffix is to decide.
    format: str | None = None
    # "parse", "text", or None where the user has not said.
    quotes: str | None = None
    prompt: str | None = None
    group_by: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    answer_field: str | None = None
    # Whether an ambiguous file is refused. Where a run's rows are read again, their checksums settle it.
    strict: bool = False
    token_dtype: str | None = None
    separator: str | None = None
    answers_from: int | None = None
    join_by: str | None = None
    # A run's rows are read again with the shapes that it knew, or their checksums would differ.
    shapes_version: int = 1

    @cached_property
    def prompt_parts(self) -> Template:
        if self.prompt is not None:
            return split_template(self.prompt)
        return (("", self.prompt_field),) if self.prompt_field else ()

    @property
    def quote_character(self) -> str | None:
        return None if self.quotes == "text" else '"'


def split_template(template: str) -> Template:
    try:
        parts = list(Formatter().parse(template))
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
