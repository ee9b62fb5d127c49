"""The `ppl` command, in a process of its own."""

import json
import subprocess
import sys
from typing import Any

# A child's peak starts from its parent's, so a small process stands between this large one and the command.
_WITH_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def run_ppl(facts: dict[str, Any], *arguments: Any) -> dict[str, Any]:
    """Return the JSON that it prints, and note its peak resident memory among a row's `facts`."""
    command = [sys.executable, "-c", _WITH_PEAK, sys.executable, "-m", "ppl", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"ppl {arguments[0]} failed:\n{done.stderr}")
    facts["resident_mib"] = int(done.stderr.split()[-1]) / (2**20 if sys.platform == "darwin" else 1024)
    return json.loads(done.stdout)
