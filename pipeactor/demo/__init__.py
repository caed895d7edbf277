"""What `pipeactor demo` trains: a small byte-level transformer, and its text."""
