"""Turns a program on the whole batch into programs on its microbatches that compute the same."""
