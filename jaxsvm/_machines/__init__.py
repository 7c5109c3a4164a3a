"""The five formulations as adapters onto the dual, multiclass, and the fitted model."""
