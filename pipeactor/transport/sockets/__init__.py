"""The ZeroMQ channel, with its authentication and heartbeats."""
