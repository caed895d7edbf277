"""Moving large arrays between ranks with JAX's transfer server."""
