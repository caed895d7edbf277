"""Applies the analysis of rows to a chunk, so that microbatches give the whole batch's result."""
