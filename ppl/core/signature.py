"""The signature: all that makes two scores comparable, written as one line."""

from dataclasses import asdict, dataclass

DIGEST_CHARACTERS = 12


@dataclass(frozen=True)
class Signature:
    """The settings behind a score. A field that does not apply is None, and is left out of the line."""

    protocol: str
    window: int | None = None
    stride: int | None = None
    # Set only if a chat or a completion was scored in a window longer than `window`.
    longest_window: int | None = None
    bos: str | None = None
    prefix: int | None = None
    # The ids that the tokenizer adds to each text besides the prefix.
    added: str | None = None
    # Set only where it differs from the protocol's. "markup" is for the texts that a chat template wrote.
    special_tokens: str | None = None
    dtype: str | None = None
    # Set only where the head could not give float32 logits.
    logits: str | None = None
    tokenizer: str | None = None
    text: str | None = None

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in asdict(self).items() if value is not None)


def signature_fields(line: str) -> dict[str, str]:
    return dict(field.split("=", 1) for field in line.split())
