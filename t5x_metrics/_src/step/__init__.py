"""The state, the gradient, the optimiser, and the compiled step with its window."""
