"""Run folders: what `out` writes, resumes and reads back."""
