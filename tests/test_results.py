import json
import math
import runpy
from pathlib import Path

import pytest

import ppl

SURE = [0.9] * 9


@pytest.mark.parametrize(
    ("probabilities", "perplexity"),
    [
        ([0.5, 0.25, 0.125], 4),
        ([0.25] * 7, 4),
        ([0.5] * 10, 2),
        ([*SURE, 0.0001], 2.7617),
        ([*SURE, 0.01], 1.7425),
        ([1.0], 1),
    ],
)
def test_perplexity_is_the_inverse_geometric_mean(probabilities, perplexity):
    result = ppl.from_probabilities(iter(probabilities))
    assert result.perplexity == pytest.approx(perplexity, rel=1e-4)
    assert result.bits_per_token == pytest.approx(math.log2(perplexity), rel=1e-4)
    assert (result.tokens, result.bits_per_byte, result.interval) == (len(probabilities), None, None)


@pytest.mark.parametrize("probabilities", [[], [1.5], [-0.1], [math.nan], ["half"], 0.5])
def test_what_is_no_probability_is_refused(probabilities):
    with pytest.raises(ppl.PplError, match=r"(?i)probabilit"):
        ppl.from_probabilities(probabilities)


def test_an_impossible_token_gives_infinity_in_strict_json_and_back():
    result = ppl.from_probabilities([0.5, 0.0])
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert stored["perplexity"] == stored["nll"] == "Infinity"
    assert ppl.Result.from_dict(stored) == result


def test_the_penguin_example_shows_one_token_reversing_the_order(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "penguin.py"))
    shown = capsys.readouterr().out
    assert all(figure in shown for figure in ("2.7617", "1.4656", "13.288", "0.81", "1.7425"))
    assert "0.0001, B wins" in shown
    assert "0.01, A wins" in shown
