"""Pure-Python wheels that travel with a checkout to a machine with no network. wheels.txt lists them."""

import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

PEERS = {"cut_cross_entropy": "Cut Cross-Entropy", "liger_kernel": "Liger-Kernel", "lm_eval": "lm-eval"}


def unpack(wheels: Path, target: Path) -> list[str]:
    """Unpack each whole wheel, and name its package. This needs no pip, and changes no environment."""
    unpacked = []
    for wheel in sorted(wheels.glob("*-none-any.whl")):
        name = wheel.name.partition("-")[0]
        if name in unpacked:
            print(f"{wheel} is a second version of {name}, and is left out.", file=sys.stderr)
        elif not zipfile.is_zipfile(wheel):
            print(f"{wheel} is damaged, and is left out. `make wheels` replaces it.", file=sys.stderr)
        else:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
            unpacked.append(name)
    return unpacked


def missing_peers() -> list[str]:
    return [name for module, name in PEERS.items() if find_spec(module) is None]
