"""`merge_runs`: make one run folder of those of several jobs."""

import os
import secrets
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path, PurePath

import numpy as np

from ppl.analysis.saved_sums import MergedSums, read_ledger
from ppl.api.running import Location
from ppl.errors import PplError, option
from ppl.inputs.ledger import Ledger
from ppl.results.corpus import Result
from ppl.storage import files
from ppl.storage.folder import lock_folder
from ppl.storage.manifest import Manifest, named_folder, stored_rules
from ppl.storage.merging import RunTables, merge_table
from ppl.storage.overwriting import check_folder, run_names
from ppl.storage.saved_result import saved_result
from ppl.storage.saved_totals import SavedTotals
from ppl.storage.tables import read_reading

# A merged run is written here, inside its folder, and moved up once it is whole.
_DRAFT = ".merged"
# The run of the files that are being added to a folder.
NEW_FILES = ".added"
_MOST_NAMED = 10


@dataclass(frozen=True)
class SavedRun:
    """A complete run that can be merged. All its tables have been verified."""

    folder: Path
    manifest: Manifest
    result: Result
    totals: SavedTotals
    ledger: Ledger

    @classmethod
    def read(cls, folder: Path) -> "SavedRun":
        result = saved_result(folder, with_tokens=True)
        if not (folder / files.TOTALS).exists():
            raise PplError(
                f'The run in "{folder}" cannot be merged or take more files, since it has no {files.TOTALS}. '
                "A reference, a side of a comparison and a run that an earlier version began have none. "
                f"Score its text into a new {option('out')} folder."
            )
        totals = SavedTotals.read(folder)
        return cls(folder, Manifest.read(folder), result, totals, read_ledger(totals.record))

    @property
    def outputs(self) -> dict[str, object]:
        """What it saved besides the scores, by the option that asks for it."""
        return {
            "group_by": self.totals.record["group_by"],
            "by_position": self.result.by_position is not None,
            "save_tokens": (self.folder / files.TOKENS).exists(),
            "metric": self.manifest.metrics,
        }


def merge_runs(runs: Location | Iterable[Location], *, out: Location) -> Result:
    """Write the folder that one run would have written. It needs no model and no text.

    `runs` are the folders of all the jobs that `shard` made of one input, or of runs on different files, in order.
    """
    folder = check_folder(out, run_names(False, out))
    saved = list(_read_runs(runs, folder))
    inputs: dict[object, list[SavedRun]] = defaultdict(list)
    for at, run in enumerate(saved):
        job = run.manifest.job
        inputs[at if job is None else (*job["listing"], job["shard"][1])].append(run)
    numbers, count = list[np.ndarray](), 0
    for jobs in inputs.values():
        _check_jobs(jobs)
        own = np.arange(1 + max(file for job in jobs for file in job.ledger.files())) + count
        numbers, count = numbers + [own] * len(jobs), count + len(own)
    if len(inputs) > 1:
        _check_different_files(list(inputs.values()))
    finish_broken_merge(folder)
    with lock_folder(folder, run_names(False, out)):
        return merge_into(
            folder, [job for jobs in inputs.values() for job in jobs], numbers, may_replace=False
        )


def _read_runs(runs: Location | Iterable[Location], out: Path) -> Iterator[SavedRun]:
    shards: dict[tuple[int, ...], tuple[int, ...]] = {}
    found = False
    for name in [runs] if isinstance(runs, str | os.PathLike) else runs:
        given = named_folder(name)
        for folder in [given] if given.exists() else sorted(map(Path, glob(str(given)))) or [given]:  # noqa: PTH207
            # The pattern of the jobs' folders may match the result of an earlier merge.
            if folder.resolve() != out.resolve():
                run, found = SavedRun.read(folder), True
                # A thousand jobs have the same long list.
                own = shards.setdefault(tuple(run.manifest.shards), tuple(run.manifest.shards))
                yield replace(run, manifest=replace(run.manifest, shards=own))
    if not found:
        raise PplError(f"There is nothing to merge. Give the runs' folders, and another as {option('out')}.")


def _check_jobs(jobs: Sequence[SavedRun]) -> None:
    """Refuse the jobs of one input unless they have scored each part of it exactly once."""
    if (first := jobs[0].manifest.job) is None:
        return
    count, folders = first["shard"][1], defaultdict(list)
    for run in jobs:
        assert run.manifest.job is not None
        folders[run.manifest.job["shard"][0]].append(f'"{run.folder}"')
    faults = [
        f"Shard {at}/{count} is there twice, in {' and '.join(own)}."
        for at, own in folders.items()
        if own[1:]
    ]
    if missing := [f"{at}/{count}" for at in range(count) if at not in folders]:
        more = f" and {len(missing) - _MOST_NAMED:,} more" if missing[_MOST_NAMED:] else ""
        faults.append(f'Missing beside "{jobs[0].folder}": shard {", ".join(missing[:_MOST_NAMED])}{more}.')
    if faults:
        raise PplError(
            f"{' '.join(faults[-_MOST_NAMED:])} Give each job's folder once. All must have begun with the same files."
        )
    teams = Counter(
        (shard, hash(tuple(team.weights)), len(team.weights), team.place)
        for run in jobs
        for shard, team in (run.manifest.teams or {}).items()
    )
    sizes = {shard: (weights, size) for shard, weights, size, _ in teams}
    expected = Counter((shard, *team, place) for shard, team in sizes.items() for place in range(team[1]))
    shards = jobs[0].manifest.shards
    if teams != expected or len(sizes) < len(shards) or any(run.manifest.shards != shards for run in jobs):
        raise PplError(
            "The jobs divided the files in different ways, so some text is missing or was scored twice. "
            "A file's size changed between their starts. Score the files again, into new folders."
        )


def _check_different_files(inputs: Sequence[Sequence[SavedRun]]) -> None:
    seen: dict[tuple[str, str], tuple[int, Path]] = {}
    for at, run in ((at, run) for at, jobs in enumerate(inputs) for run in jobs):
        if not run.totals.record["is_by_file"]:
            raise PplError(
                f'The run in "{run.folder}" is not one of whole files, so it can be merged only with the other jobs '
                f"that {option('shard')} made of its input."
            )
        for tally in run.ledger.files().values():
            name = tally.name or ""
            # It may have changed between the runs, or have been named by another path.
            for key in (name, ""), *([(PurePath(name).name, tally.text)] if tally.size else []):
                owner, folder = seen.setdefault(key, (at, run.folder))
                if owner != at:
                    raise PplError(f'{name} is there twice, in "{folder}" and "{run.folder}". Leave one out.')


def merge_into(
    folder: Path, runs: Sequence[SavedRun], numbers: Sequence[np.ndarray], may_replace: bool
) -> Result:
    """Merge runs into a folder that is locked. `numbers` has, for each run, its files' numbers in the whole."""
    first = runs[0]
    _check_alike(runs)
    sums = MergedSums(stored_rules(first.manifest.runs[0]), [run.totals for run in runs], numbers)
    result, ledger = sums.merge_results([run.result for run in runs]), sums.ledger
    manifest = replace(first.manifest, job=None, shards=(0,), mark=secrets.token_hex(4))
    manifest = manifest.completed(ledger, first.totals.record["is_by_file"])
    manifest = replace(manifest, text=ledger.text_digest() if len(ledger.files()) == 1 else None)
    if not may_replace and (folder / files.MANIFEST).exists():
        earlier = Manifest.read(folder)
        is_same = earlier.input == manifest.input and not any(earlier.differences(manifest))
        if not (
            is_same and (folder / files.TOTALS).exists() and SavedRun.read(folder).outputs == first.outputs
        ):
            raise PplError(f'"{folder}" holds another run. Choose another {option("out")} folder.')
    draft, saved = folder / _DRAFT, result.to_dict()
    shutil.rmtree(draft, ignore_errors=True)
    with files.writing_in(folder):
        draft.mkdir()
    tables = [RunTables(run.folder, run.ledger, own) for run, own in zip(runs, numbers, strict=True)]
    for name in (files.DOCUMENTS, files.BLOCKS, *([files.TOKENS] if first.outputs["save_tokens"] else [])):
        merge_table(name, tables, ledger, draft, saved)
    sums.save().write(draft, draft, saved)
    manifest.write(draft, draft)
    files.write_json(draft / files.RESULT, saved, draft)
    _move_draft(folder)
    return result


def finish_broken_merge(folder: Path) -> None:
    """Finish a merge that was killed while it moved its whole result into place."""
    if (folder / _DRAFT / files.RESULT).exists():
        with lock_folder(folder, ()):
            _move_draft(folder)


def _move_draft(folder: Path) -> None:
    draft = folder / _DRAFT
    shutil.rmtree(folder / NEW_FILES, ignore_errors=True)
    with files.writing_in(folder):
        for name in (files.MANIFEST, files.DOCUMENTS, files.BLOCKS, files.TOKENS, files.TOTALS, files.RESULT):
            if (draft / name).exists():
                (draft / name).replace(folder / name)
    shutil.rmtree(draft, ignore_errors=True)


def _check_alike(runs: Sequence[SavedRun]) -> None:
    # A job that had no document does not record how its input was read.
    first = next((run for run in runs if run.result.documents), runs[0])
    reading = read_reading(first.folder)
    chats = next(filter(None, (run.totals.record["facts"]["chats"] for run in runs)), None)
    for run in runs:
        differences = list(dict.fromkeys(run.manifest.differences(first.manifest)))
        differences += [
            f"another {option(name)}" for name, value in run.outputs.items() if value != first.outputs[name]
        ]
        if run.result.documents and read_reading(run.folder) != reading:
            differences.append("other input options")
        facts = run.totals.record["facts"]
        if facts["chats"] not in (None, chats):
            differences.append(f"another chat template or {option('last_turn')}")
        if facts["rounded_logits"] != first.totals.record["facts"]["rounded_logits"]:
            differences.append("logits of another dtype")
        if differences:
            raise PplError(
                f'Unlike "{first.folder}", "{run.folder}" holds a run with {" and ".join(differences)}. '
                "Only runs of one command can be merged."
            )
