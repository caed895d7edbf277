"""Traces a `Model`, and wraps each chunk's graph as a layer."""
