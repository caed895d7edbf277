"""Trees from rank to rank. Nothing here knows a model."""
