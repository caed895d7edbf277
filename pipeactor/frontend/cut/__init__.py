"""Chooses where a traced `Model` is cut, and assigns each operation to a chunk."""
