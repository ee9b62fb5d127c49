"""From files and Python objects to documents, token ids and windows."""
