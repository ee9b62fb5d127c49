"""From documents to token ids and masks. This folder owns the tokenizer and its chat template."""
