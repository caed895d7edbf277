"""Passing an example's shapes through the model, to estimate costs and compile ahead."""
