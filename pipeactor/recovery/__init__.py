"""Going on after a lost rank or a resize, from a snapshot and the changes since."""
