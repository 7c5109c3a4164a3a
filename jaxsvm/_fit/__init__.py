"""Formulations, class pairs, the pipeline that solves them, and the fitted model."""
