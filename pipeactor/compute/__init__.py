"""A stage's weights, and the compiled programs that run its layers. It uses no sockets."""
