"""Sends pytrees between processes. It knows nothing of models."""
