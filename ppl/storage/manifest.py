"""run.json: which run a folder holds."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ppl.core.paths import user_path
from ppl.core.protocols import LM_EVAL, PROTOCOLS, Rules
from ppl.errors import PplError, option
from ppl.storage.files import MANIFEST, read_json, reading, write_json

FORMAT = 2
RULES = ("protocol", "window", "stride", "bos", "special_tokens")
# The rules that hold only where an option is left out, and that option. Earlier versions had none of them.
DEFAULT_RULES = {"prompted_window": "window", "finds_markup": "special_tokens", "follows_template": "bos"}


@dataclass(frozen=True)
class Manifest:
    """All that must be the same for a folder's run to be resumed or read back."""

    # Each run's rules, tokenizer and models.
    runs: list[dict[str, Any]]
    # Whether parts hold each token's entropy, rank and first choice.
    statistics: bool = False
    # The digest of the whole input, once the run is complete.
    input: str | None = None
    format: int = FORMAT
    # In a run that saves a reference: the checksums of its files, other than the states. Empty until it is complete.
    reference: dict[str, str] | None = None
    # A random word in the name of each part and each file of states. Their names differ from run to run, so
    # copying one folder over another leaves the files of both. Format 1 has none.
    mark: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        stored = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST):
            if stored["format"] > FORMAT:
                raise PplError(
                    f'"{folder}" is in format {stored["format"]}, and this version of fused-ppl reads up to '
                    f"{FORMAT}. Upgrade it."
                )
            return cls(stored.pop("tracks"), **stored)

    def write(self, folder: Path, scratch: Path) -> None:
        fields = asdict(self)
        write_json(folder / MANIFEST, {"tracks": fields.pop("runs")} | fields, scratch)

    def differences(self, wanted: "Manifest") -> Iterator[str]:
        """Phrases that go on from "the folder holds a run with"."""
        counts = [sum(len(run["models"]) for run in side.runs) for side in (self, wanted)]
        if counts[0] != counts[1]:
            yield "one model, not two" if counts[0] == 1 else "two models, not one"
            return
        if len(self.runs) != len(wanted.runs):
            yield "other models"
            return
        for stored, run in zip(self.runs, wanted.runs, strict=True):
            for name in RULES:
                if stored.get(name) != run[name]:
                    yield f"another protocol ({name} {stored.get(name) or 'unset'}, not {run[name] or 'unset'})"
            for rule, name in DEFAULT_RULES.items():
                if stored.get(name) == run[name] and stored.get(rule, run[rule]) != run[rule]:
                    yield f"another protocol ({option(name)} {'left out' if stored[rule] else 'given'})"
            for models in zip(stored["models"], run["models"], strict=True):
                yield from _model_differences(*models)
            if stored["tokenizer"] != run["tokenizer"]:
                yield "another tokenizer"
            elif stored.get("added", []) != run["added"]:
                yield "other tokens added to each text"

    def earlier_faults(self, model_name: str | None) -> Iterator[str]:
        """What may be wrong with a figure of format 1. Phrases that go on from "an earlier version, which"."""
        if self.format > 1:
            return
        if (model_name or "").lower().endswith(".gguf"):
            yield "skipped any RoPE scaling in a GGUF file, and could misread its tokenizer"
        for run in self.runs:
            _, adds_bos, _ = run["tokenizer"] or (None, False, None)
            if adds_bos and run["protocol"] == LM_EVAL.name:
                yield "gave each text one BOS where lm-eval gives two"
            if any(model["adapter"].get("alora_invocation_tokens") for model in run["models"]):
                yield "let an activated LoRA see later tokens"


def stored_rules(run: dict[str, Any]) -> Rules:
    """The rules of one of a manifest's runs."""
    given = {name: run[name] for name in (*RULES[1:], *DEFAULT_RULES) if name in run}
    return Rules(PROTOCOLS[run["protocol"]], **given)


def is_of_earlier_rules(run: dict[str, Any]) -> bool:
    return run.keys().isdisjoint(DEFAULT_RULES)


def named_folder(name: str | os.PathLike[str]) -> Path:
    """A run's folder. "~" is the home folder, unless a run was saved under that very name."""
    return Path(name) if Path(name, MANIFEST).exists() else user_path(name)


def is_saved_run(name: str) -> bool:
    """A model's folder can hold a run as well, and is then taken for the model."""
    folder = named_folder(name)
    is_model = any((folder / config).exists() for config in ("config.json", "adapter_config.json"))
    return (folder / MANIFEST).is_file() and not is_model


def _model_differences(stored: dict[str, Any], model: dict[str, Any]) -> Iterator[str]:
    if stored["dtype"] != model["dtype"]:
        yield f"another dtype ({stored['dtype']}, not {model['dtype']})"
    elif any(stored[name] != model[name] for name in ("weights", "without adapter")):
        yield "another model (its weights differ)"
    elif stored["adapters in use"] != model["adapters in use"]:
        yield "another model (other adapters are in use)"
    elif stored.get("adapter scales", model["adapter scales"]) != model["adapter scales"]:
        yield "another model (its adapter has another scale)"
    elif _is_quantized_by_config(stored) != _is_quantized_by_config(model) or (
        stored.get("quantization", model["quantization"]) != model["quantization"]
    ):
        yield "another model (it is quantized in another way)"
    elif "quantization" not in stored and model["quantization"] and not _is_quantized_by_config(model):
        yield "a quantized model whose settings an earlier version did not record"
    else:
        for part in ("config", "adapter"):
            for name in _changed(stored[part], model[part]):
                yield f'another model (its {part} differs in "{name}")'


def _is_quantized_by_config(model: dict[str, Any]) -> bool:
    settings = model["config"].get("quantization_config")
    # transformers notes a GGUF file's name there, though the weights that it loads from one are plain.
    return bool(settings) and settings.get("quant_method") != "gguf"


def _changed(stored: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    """A key that only one side has comes from another version of a library, and is no change."""
    for name in sorted(stored.keys() & settings.keys()):
        if isinstance(stored[name], dict) and isinstance(settings[name], dict):
            yield from (f"{name}.{inner}" for inner in _changed(stored[name], settings[name]))
        elif stored[name] != settings[name]:
            yield name
