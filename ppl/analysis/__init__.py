"""From token figures to totals, results and comparisons."""
