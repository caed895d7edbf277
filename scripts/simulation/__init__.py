"""The real controller and workers on an in-memory network, under a seeded scheduler."""
