"""The PyTorch backend, for CPUs, Apple GPUs and anything else without Triton."""

from fused_logprobs.chunked.functions import logit_logprobs, token_divergence, token_logprobs, token_stats

__all__ = ["logit_logprobs", "token_divergence", "token_logprobs", "token_stats"]
