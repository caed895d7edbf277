"""The graph of a traced function, what is known of each primitive, and the passes over graphs."""
