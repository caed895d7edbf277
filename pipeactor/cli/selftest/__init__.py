"""`pipeactor doctor --full`: real pipelines on this machine's devices, against one-process JAX."""
