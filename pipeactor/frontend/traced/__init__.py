"""Traces a `Model`, and makes of each chunk a layer that runs the graph which it is sent."""
