"""Searches over hyperparameters, with scikit-learn's conventions."""
