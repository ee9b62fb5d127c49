"""From files, data sets and Python objects to rows, and from rows to documents."""
