"""A whole model as one function: tracing it, and cutting it into chunks."""
