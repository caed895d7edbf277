"""The actor that every rank runs, in a process of its own or in the caller's threads."""
