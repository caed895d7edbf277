"""Passes that make the gradients of weights cheaper to compute and to add up."""
