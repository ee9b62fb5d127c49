"""The public functions. Each loads what it needs, and calls `ppl.pipeline.evaluate`."""
