"""Writes some of a file's rows to another file, as they were given."""
