"""Give a saved run more files: only the new ones are scored, in a run of their own that is then merged into it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

import numpy as np

from ppl.api.merging import NEW_FILES, SavedRun, finish_broken_merge, merge_into
from ppl.api.running import Outputs, score_one
from ppl.core.options import Options
from ppl.core.paths import relative_names
from ppl.errors import PplError, option
from ppl.inputs.file_rows import select_files
from ppl.inputs.rows import Source
from ppl.results.corpus import Result
from ppl.scoring.processes import on_first_process
from ppl.scoring.run import Run
from ppl.storage import files
from ppl.storage.folder import lock_folder
from ppl.storage.manifest import Manifest
from ppl.storage.overwriting import run_names
from ppl.storage.tables import read_reading


def score_into_folder(run: Run, source: Source, options: Options, outputs: Outputs) -> Result:
    """Score, resume or grow the run in `outputs.out`."""
    folder = Path(outputs.out or "")

    def score(source: Source, outputs: Outputs) -> Result:
        return score_one(run, source, options, outputs)

    can_grow = source.can_repeat and not source.shard and run.corpus(source).is_by_file
    names = [name for name, _ in source.files] if can_grow else []
    old = on_first_process(options.distributed, lambda: _find_old_files(folder, names, source, outputs))
    if not old:
        return score(source, outputs)
    new = sorted(set(range(len(names))) - set(old))
    # This checks the old files, and finishes their run if it was broken off.
    is_complete = (folder / files.RESULT).exists()
    score(select_files(source, old), replace(outputs, html=None) if is_complete else outputs)
    added = replace(outputs, out=folder / NEW_FILES, html=None)
    try:
        score_into_folder(run, select_files(source, new), options, added)
    except PplError as error:
        if NEW_FILES not in str(error):
            raise
        raise PplError(
            f"{error} That folder has only the work on the new files, and you may delete it."
        ) from error

    def merge() -> Result:
        with lock_folder(folder, run_names(False, folder)):
            runs = [SavedRun.read(folder), SavedRun.read(folder / NEW_FILES)]
            if [len(each.ledger.files()) for each in runs] != [len(old), len(new)]:
                raise PplError(f'Another run has changed "{folder}". Run the same command again.')
            return merge_into(folder, runs, [np.array(old), np.array(new)], may_replace=True)

    result = on_first_process(options.distributed, merge)
    # A page needs every token's score, which a folder does not keep.
    return result if outputs.html is None else score(source, outputs)


def _find_old_files(folder: Path, names: Sequence[str], source: Source, outputs: Outputs) -> list[int]:
    """If the folder's run had only some of these files: their numbers, in that run's order."""
    finish_broken_merge(folder)
    if not (names and (folder / files.MANIFEST).exists()):
        return []
    manifest = Manifest.read(folder)
    if not manifest.files or manifest.reference is not None or manifest.model_count > 1:
        return []
    is_complete = (folder / files.RESULT).exists()
    # A run whose result was deleted is scored afresh.
    if len(names) <= len(manifest.files) or (manifest.input and not is_complete):
        return []
    old = _match_names(manifest.files, names)
    if -1 in old or len(set(old)) < len(old):
        name = next(name for name, at in zip(manifest.files, old, strict=True) if at < 0 or old.count(at) > 1)
        raise PplError(
            f'"{folder}" holds a run on another text: {name} is no longer among the files. '
            f"Give all its files and the new ones, or choose another {option('out')} folder."
        )
    if is_complete:
        asked = {
            "group_by": list(source.group_by),
            "by_position": outputs.by_position,
            "save_tokens": outputs.save_tokens,
            "metric": outputs.metric_settings,
        }
        saved = SavedRun.read(folder)
        changes = [f"another {option(name)}" for name, value in saved.outputs.items() if value != asked[name]]
        if saved.result.documents and read_reading(folder) != json.loads(json.dumps(source.reading)):
            changes.append("other input options")
        if changes:
            raise PplError(
                f'"{folder}" holds a run on fewer files, with {" and ".join(changes)}. To add files, use the same '
                f"command, or choose another {option('out')} folder."
            )
    return old


def _match_names(saved: Sequence[str], names: Sequence[str]) -> list[int]:
    """The number of each saved name among `names`, or -1. The files may since have moved together."""
    whole = {name: at for at, name in enumerate(names)}
    by_ending = defaultdict(list)
    for at, name in enumerate(names):
        parts = PurePath(name).parts
        for first in range(len(parts)):
            by_ending["/".join(parts[first:])].append(at)
    moved = (by_ending[ending] for ending in relative_names(saved))
    return [whole.get(name, own[0] if len(own) == 1 else -1) for name, own in zip(saved, moved, strict=True)]
