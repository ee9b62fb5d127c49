"""Results as text: summaries, leaderboards, coloured tokens, rows of data and the progress bar."""
