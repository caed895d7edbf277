"""Layers in, compiled programs out. Nothing here knows a socket."""
