"""Splits an Optax optimizer for the whole model, so that each stage updates its own weights."""

from pipeactor.optim.gradient import sum_dtype
from pipeactor.optim.programs import Exchange
from pipeactor.optim.sharding import Replicas
from pipeactor.optim.split import SplitOptimizer
from pipeactor.optim.update import PendingUpdate

__all__ = ["Exchange", "PendingUpdate", "Replicas", "SplitOptimizer", "sum_dtype"]
