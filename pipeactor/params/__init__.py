"""Replacing the parameters or the optimizer's state of a running pipeline."""
