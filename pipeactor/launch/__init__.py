"""The launchers, which start the ranks' processes."""
