"""Inference calls and sequences, in the caller and on the stages."""
