"""A worker as a process: its command line, its output, its JAX, and its end."""
