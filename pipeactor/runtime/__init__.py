"""What every feature runs on: the driver in the caller, and the executor on each stage."""
