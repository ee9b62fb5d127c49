"""Benchmarks, tile tuning and checks of the compiled kernels. `python -m benchmarks` runs them on a GPU."""
