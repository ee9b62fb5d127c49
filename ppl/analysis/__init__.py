"""From the token table to totals, results and comparisons."""
