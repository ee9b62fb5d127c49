"""Loading a model, finding its head, and running it on batches."""
