"""From a model's name to its files, which the tokenizer and the model are both loaded from."""
