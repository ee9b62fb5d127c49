"""The steps of `python -m benchmarks`. Each is a process of its own, since a CUDA error spoils all later calls."""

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
GPU_BYTES_FOR_A_WORKER = 6 * 2**30
PYTEST = ["-m", "pytest", "-v", "-rfE", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclass(frozen=True)
class Setting:
    folder: Path
    unpacked_wheels: Path
    workers: int
    rehearsal: bool

    @property
    def size(self) -> str:
        return "--size=tiny" if self.rehearsal else "--size=gpu"

    @property
    def in_parallel(self) -> list[str]:
        if self.workers == 1 or not find_spec("xdist"):
            return []
        return ["-p", "xdist.plugin", f"-n{self.workers}", "--dist=worksteal"]


Arguments = Callable[[Setting, float], list[str]]


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    """Its limit. The limits add up to more than the run's, which then cuts the last steps short."""
    arguments: Arguments
    variables: dict[str, str] = field(default_factory=dict)
    interpreted: bool = False
    """Whether a rehearsal runs it in Triton's interpreter, which cannot run every peer."""
    large: bool = False
    """Whether it has no case of a rehearsal's size."""

    def command(self, setting: Setting, seconds: float) -> list[str]:
        return [sys.executable, *self.arguments(setting, seconds)]

    def environment(self, setting: Setting) -> dict[str, str]:
        paths = [ROOT, ROOT / "kernels", setting.unpacked_wheels, os.environ.get("PYTHONPATH")]
        tuned = setting.folder / record.TILES
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            # Whatever plugins the machine has may not suit the carried pytest.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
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


def _tiles(setting: Setting, seconds: float) -> list[str]:
    return ["-m", "benchmarks.tuning", str(setting.folder), setting.size, f"--seconds={seconds:.0f}"]


def _tests(setting: Setting, seconds: float) -> list[str]:
    options = ["-m", "gpu and not hub", "--continue-on-collection-errors", "-rfEs", "--durations=10"]
    return [*PYTEST, *options, *setting.in_parallel, *gpu_test_files()]


def _warm_up(setting: Setting, seconds: float) -> list[str]:
    suites = ["benchmarks/suites/test_op.py", "benchmarks/suites/test_divergence.py"]
    return [*PYTEST, "-p", "benchmarks.support.warming", setting.size, *setting.in_parallel, *suites]


def _suite(name: str, *options: str) -> Arguments:
    def arguments(setting: Setting, seconds: float) -> list[str]:
        return [
            *PYTEST,
            f"benchmarks/suites/test_{name}.py",
            setting.size,
            f"--results={setting.folder}",
            *options,
        ]

    return arguments


# Tiles come first, so that the tests and the benchmarks run on the winners.
STEPS = [
    Step("tiles", 105, _tiles, ONE_THREAD, interpreted=True),
    Step("tests", 150, _tests, ONE_THREAD),
    Step("warm-up", 45, _warm_up, ONE_THREAD),
    Step("op", 110, _suite("op", "-k", "not 65536")),
    Step("divergence", 45, _suite("divergence")),
    Step("end-to-end", 120, _suite("end_to_end")),
    Step("op-65536", 80, _suite("op", "-k", "65536"), large=True),
    Step("lm-eval", 45, _suite("lm_eval")),
]
