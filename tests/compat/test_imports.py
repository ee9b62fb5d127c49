import subprocess
import sys
from importlib import import_module

import pytest

import ppl


@pytest.mark.parametrize(
    ("module", "distribution"), [("lm_eval", "lm-eval"), ("torchmetrics", "torchmetrics")]
)
def test_a_missing_library_is_named(monkeypatch, module, distribution):
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"ppl.compat.{module}", raising=False)
    with pytest.raises(ImportError, match=f"pip install {distribution}$") as raised:
        import_module(f"ppl.compat.{module}")
    assert isinstance(raised.value, ppl.PplError)


def test_drop_ins_are_attributes_that_load_on_first_use():
    program = """
import sys, ppl
assert not hasattr(ppl.compat, "other") and "torch" not in sys.modules
assert callable(ppl.compat.evaluate.compute)
assert not {"lm_eval", "torchmetrics", "evaluate"} & set(sys.modules)
"""
    setup = f"import sys; sys.path[:] = {sys.path!r}"
    assert subprocess.run([sys.executable, "-c", setup + program], check=False).returncode == 0
