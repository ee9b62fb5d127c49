"""From token ids to windows, batches and the token table, on one process or many."""
