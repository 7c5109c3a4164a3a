"""Kernel formulas, their sums and products, and which of their parameters are positive."""
