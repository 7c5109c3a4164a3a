"""The estimators and searches, in scikit-learn's style."""
