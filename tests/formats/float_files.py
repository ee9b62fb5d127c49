"""The checkpoints that make_floats.py wrote, and changed copies of them."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).with_name("floats")


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def changed(name, folder, settings=None, tensors=None):
    """A copy, after these functions have changed its quantization config and its tensors in place."""
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    if settings:
        config = json.loads((folder / "config.json").read_text())
        settings(config["quantization_config"])
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "hf_quant_config.json").unlink(missing_ok=True)
    if tensors:
        stored = load_file(FOLDER / name / "model.safetensors")
        tensors(stored)
        save_file({key: tensor.contiguous() for key, tensor in stored.items()}, folder / "model.safetensors")
    return folder
