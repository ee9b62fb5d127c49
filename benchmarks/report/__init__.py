"""Tables and a plot, made from measured rows."""
