"""Models and data on disk."""
