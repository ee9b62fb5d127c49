"""From token ids to windows, batches and token figures, on one process or many."""
