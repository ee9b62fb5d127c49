"""The steps of `python -m benchmarks`. Each is a process of its own, since a CUDA error spoils all later calls."""

import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.support import record

ROOT = Path(__file__).parents[2]
TABLE_VARIABLE = "FUSED_LOGPROBS_TILES"
TUNING = "tiles"
GPU_BYTES_FOR_A_WORKER = 6 * 2**30
PYTEST = ["-m", "pytest", "-v", "-rfE", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
# This plugin ends each session with several collections of garbage, which are slow among torch's objects.
PYTEST += ["-p", "no:unraisableexception", "-p", "benchmarks.support.progress"]
PYTEST_BENCHMARK = ["-p", "pytest_benchmark.plugin"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclass(frozen=True)
class Setting:
    """What a step's command depends on."""

    folder: Path
    scratch: Path
    """A temporary folder, which holds the unpacked wheels."""
    workers: int
    rehearsal: bool
    resuming: bool = False
    """Whether an earlier call cut the step short."""

    def tiles_digest(self) -> str:
        tuned = self.folder / record.TILES
        return hashlib.sha256(tuned.read_bytes()).hexdigest()[:12] if tuned.exists() else "shipped"

    @property
    def size(self) -> str:
        return "--size=tiny" if self.rehearsal else "--size=gpu"

    @property
    def in_parallel(self) -> list[str]:
        if self.workers == 1 or not find_spec("xdist"):
            return []
        return ["-p", "xdist.plugin", f"-n{self.workers}", "--dist=worksteal"]


Arguments = Callable[[Setting], list[str]]


@dataclass(frozen=True)
class Step:
    """One process of the GPU command."""

    name: str
    seconds: float
    """Its limit, in case it hangs: about twice what it should take on an H100 with 16 cores."""
    arguments: Arguments
    variables: dict[str, str] = field(default_factory=dict)
    interpreted: bool = False
    """Whether a rehearsal runs it in Triton's interpreter, which cannot run every peer."""
    large: bool = False
    """Whether it has no case of a rehearsal's size."""
    prepares: tuple[str, ...] = ()
    """The steps whose contenders it compiles."""

    def command(self, setting: Setting) -> list[str]:
        return [sys.executable, *self.arguments(setting)]

    def environment(self, setting: Setting) -> dict[str, str]:
        paths = [ROOT, ROOT / "kernels", setting.scratch, os.environ.get("PYTHONPATH")]
        tuned = setting.folder / record.TILES
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            # Whatever plugins the machine has may not suit the carried pytest.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
            "BENCHMARK_PROGRESS": str(setting.folder / record.PROGRESS),
            "BENCHMARK_STEP": self.name,
            "TRITON_INTERPRET": "1" if setting.rehearsal and self.interpreted else "0",
            **({TABLE_VARIABLE: str(tuned)} if tuned.exists() else {}),
            **self.variables,
        }


def default_workers(device: Any) -> int:
    import torch

    if device.type != "cuda":
        return 1
    room = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_FOR_A_WORKER
    return max(1, min(room, len(os.sched_getaffinity(0))))


def gpu_test_files() -> list[str]:
    """Only these are collected: other tests import packages that a GPU machine may lack."""
    marked = [path for path in sorted(ROOT.glob("tests/**/*.py")) if "mark.gpu" in path.read_text()]
    # A fixture or a helper can pass its mark to any test beside it.
    files = [
        file
        for path in marked
        for file in ([path] if path.name.startswith("test_") else sorted(path.parent.glob("test_*.py")))
    ]
    return [str(file.relative_to(ROOT)) for file in dict.fromkeys(files)]


def _tiles(setting: Setting) -> list[str]:
    return ["-m", "benchmarks.tuning", str(setting.folder), setting.size, *["--resume"] * setting.resuming]


def _tests(setting: Setting) -> list[str]:
    options = ["-m", "gpu and not hub", "--continue-on-collection-errors", "-rfEs", "--durations=10"]
    return [*PYTEST, *options, *setting.in_parallel, *gpu_test_files()]


def _warm_up(setting: Setting) -> list[str]:
    suites = ["benchmarks/suites/test_op.py", "benchmarks/suites/test_divergence.py"]
    # Left to itself, pytest-benchmark would warn that xdist has disabled it.
    options = [*PYTEST_BENCHMARK, "--benchmark-disable", "-p", "benchmarks.support.warming"]
    return [*PYTEST, *options, setting.size, *setting.in_parallel, *suites]


def _suite(name: str, *options: str) -> Arguments:
    # --benchmark-only makes it an error, and no mere warning, if something disables pytest-benchmark.
    suite = [*PYTEST_BENCHMARK, "--benchmark-only", f"benchmarks/suites/test_{name}.py", *options]
    return lambda setting: [*PYTEST, *suite, setting.size, f"--results={setting.folder}"]


# Tiles come first, so that the tests and the benchmarks run on the winners.
STEPS = [
    Step(TUNING, 400, _tiles, ONE_THREAD, interpreted=True),
    Step("tests", 300, _tests, ONE_THREAD),
    Step("warm-up", 90, _warm_up, ONE_THREAD, prepares=("op", "divergence", "op-65536")),
    Step("op", 240, _suite("op", "-k", "not 65536")),
    Step("divergence", 90, _suite("divergence")),
    Step("end-to-end", 300, _suite("end_to_end")),
    Step("op-65536", 160, _suite("op", "-k", "65536"), large=True),
    Step("lm-eval", 90, _suite("lm_eval")),
    Step("choices", 150, _suite("choices")),
]
