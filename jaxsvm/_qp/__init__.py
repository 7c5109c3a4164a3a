"""The quadratic programme, its free system, the derivative of its solution, and statuses."""
