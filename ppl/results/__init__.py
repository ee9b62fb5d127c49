"""What callers get back: the scores of corpora, documents, tokens, words and choices, and comparisons."""
