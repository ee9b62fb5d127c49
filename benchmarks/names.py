"""The names in rows that the targets and the tables look for."""

OP = "op"
DIVERGENCE_SUITE = "divergence"
TILES = "tiles"

BARE_PRODUCT = "bare product"
BARE_PRODUCTS = "two bare products"
BLOCKED_PRODUCTS = "products in blocks"
WEIGHT_READ = "reading the weight"

LOGPROBS = "token_logprobs"
STATS = "token_stats"
DIVERGENCE = "token_divergence"
