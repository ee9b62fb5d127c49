"""The launcher's own plan, with a tile of the caller's choice."""

from benchmarks.support.heads import Inputs
from fused_logprobs.gpu import plan
from fused_logprobs.gpu.cards import Card
from fused_logprobs.gpu.tiles import Kernel, Tile


def plan_with(tile: Tile, kernel: Kernel, inputs: Inputs, other: Inputs, card: Card) -> plan.Plan:
    """Only the divergence reads `other`."""
    rest = inputs.targets, -100, card, lambda card, problem: tile
    if kernel == "divergence":
        return plan.plan_divergence(inputs.hidden, inputs.head, other.hidden, other.head, *rest)
    planner = plan.plan_stats if kernel == "stats" else plan.plan_logprobs
    return planner(inputs.hidden, inputs.head, *rest)
