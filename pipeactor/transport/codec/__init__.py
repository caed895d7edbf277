"""Trees and records as bytes."""
