"""`Pipeline`, `Trainer` and `spawn` without `await`."""

from pipeactor.api.blocking import Pipeline, Trainer, spawn

__all__ = ["Pipeline", "Trainer", "spawn"]
