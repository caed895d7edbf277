"""The messages, the controller's state machine and the commit. No I/O."""
