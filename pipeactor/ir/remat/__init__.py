"""Trading time for memory: what a forward pass keeps, and recomputing it instead."""
