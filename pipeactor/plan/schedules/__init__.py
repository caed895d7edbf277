"""The pipeline schedules: the order of each stage's passes."""
