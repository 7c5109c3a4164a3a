"""Solvers of the dual. They know nothing of labels or derivatives."""
