"""Passes an example's shapes through the model, to balance the cut and to compile ahead."""
