"""llama.cpp's own perplexity program."""

import re
import subprocess
from pathlib import Path

PROGRAM = "llama-perplexity"
_ATTEMPTS = 20


def perplexity(model: Path, text: Path, window: int, *flags: str) -> float:
    return _figure(r"Final estimate: PPL = ([\d.]+)", model, text, window, *flags)


def mean_kl(model: Path, text: Path, window: int, logits: Path, *flags: str) -> float:
    """`logits` is the file that `perplexity` saves for the base, given --kl-divergence-base."""
    flags = "--kl-divergence", "--kl-divergence-base", str(logits), *flags
    return _figure(r"Mean +KLD: +(-?[\d.]+)", model, text, window, *flags)


def kl_statistics(model: Path, text: Path, window: int, logits: Path, *flags: str) -> dict[str, list[float]]:
    """Each value that --kl-divergence prints, and its error if it has one, by its label."""
    flags = "--kl-divergence", "--kl-divergence-base", str(logits), *flags
    printed = _search(r"(?s)Perplexity statistics(.*Same top p.*?%)", model, text, window, *flags)
    lines = (line.split(":") for line in printed.splitlines() if line.count(":") == 1)
    return {" ".join(label.split()): list(map(float, re.findall(r"-?[\d.]+", rest))) for label, rest in lines}


def _figure(pattern: str, model: Path, text: Path, window: int, *flags: str) -> float:
    return float(_search(pattern, model, text, window, *flags))


def _search(pattern: str, model: Path, text: Path, window: int, *flags: str) -> str:
    command = [PROGRAM, "--model", model, "--file", text, "--ctx-size", str(window), "--no-escape", *flags]
    # On a busy machine the program can exit before the thread that writes its log has written the result.
    for _ in range(_ATTEMPTS):
        done = subprocess.run(command, capture_output=True, check=True, text=True, errors="replace")
        if found := re.search(pattern, done.stdout + done.stderr):
            return found[1]
    raise RuntimeError(f"{PROGRAM} printed no result: {done.stderr[-500:]}")
