"""From paths to rows: finding files, opening them, and one reader for each format."""
