"""A rank's part of the model, its connections to the others, and the executor of plans."""
