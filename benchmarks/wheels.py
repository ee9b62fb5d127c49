"""Pure-Python wheels that travel with a checkout to a machine with no network. wheels.txt lists them."""

import re
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path


def unpack_missing(wheels: Path, target: Path) -> list[str]:
    """Unpack the wheels whose packages cannot be imported, and name them. Nothing installed is shadowed."""
    unpacked = []
    for wheel in sorted(wheels.glob("*-none-any.whl")):
        try:
            with zipfile.ZipFile(wheel) as archive:
                if not any(
                    find_spec(package) or (target / package).exists() for package in _packages(archive)
                ):
                    archive.extractall(target)
                    unpacked.append(wheel.name.partition("-")[0])
        except zipfile.BadZipFile:
            print(f"{wheel} is damaged, and is left out. `make wheels` replaces it.", file=sys.stderr)
    return unpacked


def _packages(archive: zipfile.ZipFile) -> list[str]:
    return [match[1] for name in archive.namelist() if (match := re.fullmatch(r"(\w+)/__init__\.py", name))]
