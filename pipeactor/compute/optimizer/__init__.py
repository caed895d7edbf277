"""An Optax update over the whole model, of which each stage holds and computes its own share."""

from pipeactor.compute.optimizer.gradient import sum_dtype
from pipeactor.compute.optimizer.programs import Exchange
from pipeactor.compute.optimizer.sharding import Replicas
from pipeactor.compute.optimizer.split import SplitOptimizer
from pipeactor.compute.optimizer.update import PendingUpdate

__all__ = ["Exchange", "PendingUpdate", "Replicas", "SplitOptimizer", "sum_dtype"]
