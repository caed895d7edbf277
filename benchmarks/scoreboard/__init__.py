"""Public models, unedited and tiny, each trained on three stages and in one process."""
