"""What the suites, the tuner and the GPU command share: timers, rows, steps and results folders."""
