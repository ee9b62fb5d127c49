"""The public functions, and the only place that wires the other folders together. Start at flow.py."""
