"""Many fits at once, and gradient tuning."""
