"""Time candidate tiles on the GPU at hand, and turn the winners into rules of the tile table."""
