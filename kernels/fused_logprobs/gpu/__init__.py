"""The Triton backend. Only `cards`, `tiles` and `grid` can be imported without Triton."""
