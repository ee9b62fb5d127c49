"""The accuracy bound is the one that docs/op.md promises."""

import re

import pytest
import torch

from fused_logprobs import reference
from tests.op.support import ROOT


@pytest.mark.parametrize("hidden_size", [0, 768, 16384])
def test_the_bound_is_the_documented_formula(hidden_size):
    formula = re.search(
        r"\|error\| ≤ (\S+) \+ \((\S+) \+ (\S+) · D\) ·", (ROOT / "docs" / "op.md").read_text()
    )
    absolute, relative, per_feature = map(float, formula.groups())
    logits = torch.tensor([[1.0, -40.0, -torch.inf], [0.0, 0.0, 0.0]])
    expected = [absolute + (relative + per_feature * hidden_size) * 40, absolute]
    assert reference.error_bound(logits, hidden_size).tolist() == pytest.approx(expected)
