"""Starts the ranks, loads the model onto them, and drives the protocol."""
