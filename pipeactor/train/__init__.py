"""Training steps, from splitting the batch in the caller to updating the weights on the stages."""
