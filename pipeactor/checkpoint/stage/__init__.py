"""A stage's side of saving and restoring."""
