"""The program behind `scripts/faults`."""
