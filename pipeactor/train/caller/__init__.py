"""The caller's side of a step: it splits the batch, and sends each rank its part."""
