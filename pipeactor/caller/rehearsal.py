"""Balancing the cut and compiling ahead, from an example."""
