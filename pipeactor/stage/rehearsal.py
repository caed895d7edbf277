"""A rank's part in balancing the cut and compiling ahead, from an example."""
