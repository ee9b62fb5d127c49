"""Format 1 read text with the tokenizer that transformers builds from a GGUF file, which is not llama.cpp's.

The two never have the same digest, and yet most texts get the same ids from both. A run on such a text stands.
"""

from typing import Any

from transformers import AutoTokenizer

from ppl.checkpoints.locating import Checkpoint
from ppl.inputs.documents import Document
from ppl.scoring.track import Track
from ppl.tokenizing.encoder import Encoder


def earlier_encoder(track: Track, stored: dict[str, Any]) -> Encoder | None:
    """The tokenizer that `stored`, a track's settings in format 1, was scored with. None if it is no such one."""
    name, present = track.models[0].name, track.tokenizer.encoder_if_any
    digest, *_ = stored["tokenizer"] or [None]
    if not name.lower().endswith(".gguf") or present is None or digest in (None, present.digest):
        return None
    checkpoint = Checkpoint(name)
    with checkpoint.explaining_errors("tokenizer"):
        path = checkpoint.gguf_paths()[0].absolute()
        earlier = Encoder.of(AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name))
    return earlier if earlier.digest == digest else None


def had_other_ids(document: Document, earlier: Encoder, present: Encoder) -> bool:
    def ids(encoder: Encoder) -> list[list[int]]:
        return [encoder.encode([document.text], parses)[0].ids.tolist() for parses in (False, True)]

    return ids(earlier) != ids(present)
