"""The result of one model's complete run. Reading it imports no torch, which `ppl filter` relies on."""

from pathlib import Path

from ppl.errors import PplError, option
from ppl.results.corpus import Result
from ppl.storage import files
from ppl.storage.integrity import read_result
from ppl.storage.manifest import Manifest
from ppl.storage.migrate import warn_of_faults


def saved_result(folder: Path, with_tokens: bool = False) -> Result:
    if not (folder / files.MANIFEST).is_file():
        raise PplError(
            f'"{folder}" holds no saved run. Score a model with {option("out", str(folder))} first.'
        )
    manifest = Manifest.read(folder)
    if not (folder / files.RESULT).is_file():
        raise PplError(f'The run in "{folder}" is not complete. Run its command again to finish it.')
    saved = read_result(folder, with_tokens)
    if "ratio" in saved:
        sides = " and ".join(f'"{folder / side}"' for side in files.SIDES)
        raise PplError(f'"{folder}" holds a comparison. Its two runs are {sides}.')
    with files.reading(folder / files.RESULT):
        result = Result.from_dict(saved)
    warn_of_faults(folder, manifest, result.model)
    return result
