"""The checkpoint format. It knows folders, files and arrays, but no ranks or sockets."""
