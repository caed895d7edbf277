"""The caller's side: what `Pipeline`, `Trainer` and `spawn` are built from."""
