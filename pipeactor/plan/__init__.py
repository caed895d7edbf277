"""What each rank receives, runs and sends, worked out by pure passes. No I/O and no JAX."""
