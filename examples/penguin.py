"""One token can decide which of two models has the lower perplexity.

Two invented models read a sentence of ten tokens that ends in "a penguin in the fridge".
A is sure of itself and is caught out once. B gives every token even odds.
"""

import math
from statistics import mean

import ppl

SURE = [0.9] * 9
MODELS = {
    "A": [*SURE, 0.0001],
    "B": [0.5] * 10,
    "A, less surprised": [*SURE, 0.01],
}

results = {name: ppl.from_probabilities(probabilities) for name, probabilities in MODELS.items()}

print(
    f"{'Model':<18} {'Mean probability':>16} {'Last token, bits':>17} {'Bits a token':>13} {'Perplexity':>11}"
)
for name, probabilities in MODELS.items():
    last, result = -math.log2(probabilities[-1]), results[name]
    print(
        f"{name:<18} {mean(probabilities):>16.2f} {last:>17.3f} {result.bits_per_token:>13.4f} "
        f"{result.perplexity:>11.4f}"
    )

print()
for name in ("A", "A, less surprised"):
    winner = "A" if results[name].perplexity < results["B"].perplexity else "B"
    print(f"When A gives the last token {MODELS[name][-1]}, {winner} wins.")
