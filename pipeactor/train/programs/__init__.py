"""The compiled forward and backward programs of a chunk."""
