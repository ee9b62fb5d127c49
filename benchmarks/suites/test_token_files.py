"""The host's work on a large token shard. No model runs, since a CPU would need hours for a billion tokens."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry

_BLOCK = 1 << 18
# Reads the shard as a run does, and cuts every chunk into windows. Peaks are in KiB.
_CUT_INTO_WINDOWS = """
import json, re, sys
import ppl
from benchmarks.suites.models import TINY_MODEL, load
from ppl.scoring.window_table import WindowTable
from ppl.tokenizing.ids import tokenize
import torch

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

run = ppl.Scorer(load(TINY_MODEL, torch.device("cpu")).model, protocol="trainer", window=1024).run
before, tokens = peak(), 0
for chunk in run.corpus(ppl.read(sys.argv[1], token_dtype="uint16")).chunks():
    tokens += WindowTable(tokenize(chunk.documents, run.tokenizer, run.rules), run.rules).scored_tokens
print(json.dumps([tokens, peak() - before]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
@pytest.mark.sized("blocks", tiny=[], cpu=[4096], gpu=[])
def test_token_file(bench: Bench, blocks: int) -> None:
    entry = Entry(names.TOKEN_FILES, f"A shard of {2 * blocks * _BLOCK / 2**30:g} GiB", names.INTO_WINDOWS)
    ids = np.random.default_rng(0).integers(3, 300, _BLOCK).astype(np.uint16).tobytes()

    def check(printed: bytes) -> None:
        tokens, kib = json.loads(printed)
        assert tokens == (blocks * _BLOCK - 1) // 1024 * 1024
        entry.facts["resident_mib"] = kib / 1024

    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "val.bin")).open("wb") as file:
            file.writelines([ids] * blocks)
        command = [sys.executable, "-c", _CUT_INTO_WINDOWS, str(path)]
        bench(entry, lambda: subprocess.check_output(command), check, whole_job=True, once=True)
