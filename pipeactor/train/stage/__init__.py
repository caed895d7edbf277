"""A stage's side of a step: it runs the passes, sums the gradients and updates the weights."""
