"""The scikit-learn estimators: validation, labels, warnings and progress, all on the host."""
