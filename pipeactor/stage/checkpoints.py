"""A rank's part in saving and restoring."""
