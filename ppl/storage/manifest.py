"""The manifest, run.json, which says what run a folder holds."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

from ppl.core.paths import user_path
from ppl.core.protocols import PROTOCOLS, Rules
from ppl.errors import PplError, option
from ppl.inputs.ledger import Ledger
from ppl.inputs.shards import Team
from ppl.storage.files import MANIFEST, read_json, reading, write_json

FORMAT = 3
RULES = ("protocol", "window", "stride", "bos", "special_tokens")
# The rules that hold only where an option is left out, and that option.
DEFAULT_RULES = {"prompted_window": "window", "finds_markup": "special_tokens", "follows_template": "bos"}

_REASONS = {
    **dict.fromkeys(["weights", "without adapter"], "its weights differ"),
    "adapters in use": "other adapters are in use",
    "adapter scales": "its adapter has another scale",
    **dict.fromkeys(["quantized", "quantization"], "it is quantized in another way"),
}


class Job(TypedDict):
    """One of the jobs among which `shard` divides an input."""

    # Its number, and how many there are.
    shard: list[int]
    # Digests of the names of all the files, and of their sizes when the job began.
    listing: list[str]
    # Each shard that it reads: the shard's number, and the two fields of its `Team`.
    teams: list[Any]


@dataclass(frozen=True)
class Manifest:
    """All that must be the same for a folder's run to be resumed or read back."""

    # The rules, the tokenizer and the models. A comparison of two tokenizers has two runs.
    runs: list[dict[str, Any]]
    # Whether parts hold each token's entropy, rank and first choice.
    statistics: bool = False
    # The number of each shard's first file.
    shards: Sequence[int] = (0,)
    # The names of the files, if each can be read without the others.
    files: list[str] | None = None
    # In a run of one job among several, in place of `files`: which job, and what it was given.
    job: Job | None = None
    # Once the run is complete: the digest of the whole input, and that of each of `files`.
    input: str | None = None
    digests: list[str] | None = None
    # The digest that the text would have as one file. It is known only if one process has read all of it.
    text: str | None = None
    format: int = FORMAT
    # In a run that saves a reference: the checksums of its files, other than the states. Empty until it is complete.
    reference: dict[str, str] | None = None
    # A random word in the name of each part and each file of states. Their names differ from run to run, so
    # copying one folder over another leaves the files of both.
    mark: str = ""
    # The metrics that documents.parquet has columns for, each with its settings.
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The format that is on disk, if that is older. Only migrate.py reads this.
    migrated_from: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        stored = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST):
            if stored["format"] > FORMAT:
                raise PplError(
                    f'"{folder}" is in format {stored["format"]}, and this version of fused-ppl reads up to '
                    f"{FORMAT}. Upgrade it."
                )
            if stored["format"] < FORMAT:
                from ppl.storage.migrate import upgrade_manifest

                stored = upgrade_manifest(stored)
            return cls(**stored)

    def write(self, folder: Path, scratch: Path) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "migrated_from"}
        write_json(folder / MANIFEST, fields, scratch)

    def completed(self, ledger: Ledger, is_by_file: bool) -> "Manifest":
        """With the digests of the input that was scored."""
        tallies = ledger.files().values()
        names, digests = [str(tally.name) for tally in tallies], [tally.digest for tally in tallies]
        return replace(self, input=ledger.digest, files=names if is_by_file else None, digests=digests)

    @property
    def model_count(self) -> int:
        return sum(len(run["models"]) for run in self.runs)

    @property
    def teams(self) -> dict[int, Team] | None:
        return None if self.job is None else {shard: Team(*team) for shard, *team in self.job["teams"]}

    @property
    def is_partial(self) -> bool:
        """Whether it has only some of the documents of a file."""
        return any(len(team.weights) > 1 for team in (self.teams or {}).values())

    def differences(self, wanted: "Manifest") -> Iterator[str]:
        """How the saved run differs from this one, as phrases that go on from "the folder holds a run with"."""
        counts = self.model_count, wanted.model_count
        if counts[0] != counts[1]:
            yield "one model, not two" if counts[0] == 1 else "two models, not one"
            return
        if len(self.runs) != len(wanted.runs):
            yield "other models"
            return
        for stored, run in zip(self.runs, wanted.runs, strict=True):
            for name in RULES:
                if stored[name] != run[name]:
                    yield f"another protocol ({name} {stored[name] or 'unset'}, not {run[name] or 'unset'})"
            for rule, name in DEFAULT_RULES.items():
                if stored[name] == run[name] and stored[rule] != run[rule]:
                    yield f"another protocol ({option(name)} {'left out' if stored[rule] else 'given'})"
            for models in zip(stored["models"], run["models"], strict=True):
                yield from _model_differences(*models)
            if stored["tokenizer"] != run["tokenizer"]:
                yield "another tokenizer"
            elif stored["added"] != run["added"]:
                yield "other tokens added to each text"


def describe_metrics(metrics: dict[str, dict[str, Any]]) -> str:
    settings = {option(name, value) for each in metrics.values() for name, value in each.items()}
    return f"the metrics [{', '.join([*metrics, *sorted(settings)])}]" if metrics else "no metrics"


def stored_rules(run: dict[str, Any]) -> Rules:
    """The rules of one of a manifest's runs."""
    return Rules(PROTOCOLS[run["protocol"]], **{name: run[name] for name in (*RULES[1:], *DEFAULT_RULES)})


def settings_digest(run: dict[str, Any]) -> str:
    """A digest that tells one model and protocol from any other. It is saved with them, as "digest"."""
    return hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()


def named_folder(name: str | os.PathLike[str]) -> Path:
    """A run's folder. "~" is the home folder, unless a run was saved under that very name."""
    return Path(name) if Path(name, MANIFEST).exists() else user_path(name)


def is_saved_run(name: str) -> bool:
    """Whether this names a run folder. A model's folder can hold a run too, and then counts as the model."""
    folder = named_folder(name)
    is_model = any((folder / config).exists() for config in ("config.json", "adapter_config.json"))
    return (folder / MANIFEST).is_file() and not is_model


def _model_differences(stored: dict[str, Any], model: dict[str, Any]) -> Iterator[str]:
    """Compares two fingerprints. Each engine has keys of its own."""
    if stored["dtype"] != model["dtype"]:
        yield f"another dtype ({stored['dtype']}, not {model['dtype']})"
        return
    stored, model = (each | {"quantized": is_quantized_by_config(each)} for each in (stored, model))
    changed = list(_changed(stored, model))
    if reason := next((reason for name, reason in _REASONS.items() if name in changed), None):
        yield f"another model ({reason})"
    elif stored.keys() != model.keys():
        yield "another model (it is run by another engine)"
    else:
        for part, _, name in (each.partition(".") for each in changed):
            yield (
                f'another model (its {part} differs in "{name}")'
                if name
                else f"another model (its {part} differs)"
            )


def is_quantized_by_config(model: dict[str, Any]) -> bool:
    settings = model.get("config", {}).get("quantization_config")
    # transformers notes a GGUF file's name there, though the weights that it loads from one are plain.
    return bool(settings) and settings.get("quant_method") != "gguf"


def _changed(stored: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    """The keys whose values differ. A key on one side only comes from another library version, and is let pass."""
    for name in sorted(stored.keys() & settings.keys()):
        if isinstance(stored[name], dict) and isinstance(settings[name], dict):
            yield from (f"{name}.{inner}" for inner in _changed(stored[name], settings[name]))
        elif stored[name] != settings[name]:
            yield name
