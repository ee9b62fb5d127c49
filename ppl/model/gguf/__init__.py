"""A GGUF file as a transformers model.

transformers has a loader for these files, but it passes over the keys and tensors that it has no place for.
Here each one is applied, or the file is refused.
"""
