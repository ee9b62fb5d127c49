"""Files that llama.cpp's own converter wrote score as the models that they were made from."""

import numpy as np
import pytest

import ppl
from tests.model import reference
from tests.model.converted.make import FILES, MODELS, TEXT, WINDOW

gguf = pytest.importorskip("gguf")
# llama.cpp ranks a group of experts by its best two, and DeepSeek V2 by its best one.
OTHER_IN_LLAMA_CPP = ("deepseek_v2 grouped",)


def recorded(name, what):
    with np.load(FILES) as files:
        return files[f"{name}/{what}"]


def write(name, folder):
    recorded(name, "file").tofile(folder / "tiny.gguf")
    return folder / "tiny.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_scores_as_its_source_model_and_as_in_llama_cpp(name, tmp_path):
    path = write(name, tmp_path)
    found = reference.our_nll(ppl.Scorer(path, device="cpu"), reference.documents())
    assert found == pytest.approx(recorded(name, "nll"), abs=5e-5)
    theirs = float(recorded(name, "llama-perplexity"))
    if not np.isnan(theirs) and name not in OTHER_IN_LLAMA_CPP:
        result = ppl.perplexity(path, TEXT, protocol="llama.cpp", window=WINDOW, device="cpu")
        assert result.perplexity == pytest.approx(theirs, rel=2e-5)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v3", "deepseek2.expert_gating_func", 1),
        ("deepseek_v3", "deepseek2.attention.head_count_kv", 3),
        ("glm4_moe", "glm4moe.expert_gating_func", 1),
    ],
)
def test_a_setting_that_transformers_lacks_is_refused(name, key, value, tmp_path):
    path = write(name, tmp_path)
    gguf.GGUFReader(path, "r+").fields[key].parts[-1][0] = value
    with pytest.raises(ppl.PplError, match=f"{key} = {value}"):
        ppl.Scorer(path)
