"""The command on two words, beside the shortest script that gives the same figure. Both are nearly all start-up."""

import json
import subprocess
import sys

import pytest

from benchmarks.suites.models import DISTILGPT2, Pretrained
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry

TEXT = "Hello world."
SCRIPT = """
from transformers import AutoModelForCausalLM, AutoTokenizer
ids = AutoTokenizer.from_pretrained({name!r})({text!r}, return_tensors="pt").input_ids
print(AutoModelForCausalLM.from_pretrained({name!r})(ids, labels=ids).loss.exp().item())
"""


@pytest.mark.parametrize("contender", [names.SHORT_SCRIPT, names.SCORE_COMMAND])
@pytest.mark.sized("model", tiny=[], cpu=[DISTILGPT2], gpu=[])
def test_start(bench: Bench, model: Pretrained, contender: str) -> None:
    def printed(*arguments: str) -> bytes:
        return subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout

    def script() -> float:
        return float(printed("-c", SCRIPT.format(name=model.repository, text=TEXT)))

    def command() -> float:
        flags = "--text", TEXT, "--device=cpu", "--json"
        return json.loads(printed("-m", "ppl", "score", model.repository, *flags))["perplexity"]

    def check(perplexity: float) -> None:
        assert perplexity == pytest.approx(script(), rel=1e-4)

    entry = Entry(names.START, f'{model.name}, "{TEXT}"', contender, names.SHORT_SCRIPT)
    bench(entry, script if contender == names.SHORT_SCRIPT else command, check, whole_job=True)
