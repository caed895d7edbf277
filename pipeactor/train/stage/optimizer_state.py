"""Reads and replaces a stage's optimizer state by leaf, also when replicas have divided it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeactor.compute.replacement import Replacement, replace_array
from pipeactor.compute.weights import Weights
from pipeactor.runtime.stage.session import Session
from pipeactor.transport.collectives.team import complete

if TYPE_CHECKING:
    from pipeactor.optim import SplitOptimizer


class OptimizerState:
    """A stage's optimizer state, as whole leaves by name.

    The names are those of `optimizer.state_owners`, which do not depend on the replicas.
    """

    def __init__(self, optimizer: SplitOptimizer, weights: Weights) -> None:
        self.optimizer, self._weights = optimizer, weights

    def fetch(self, session: Session, name: str) -> Any:
        """The leaf on replica 0, as `Placement.on_host` gives it, and None on the others.

        Every shard of replica 0 must ask, in the same order. So must the other replicas, if
        the optimizer is sharded. Each sends a part only when asked, so that none pile up.
        """
        state, on_host = self.optimizer.state, self._weights.placement.on_host
        if (replica_slices := self.optimizer.state_parts.get(name)) is None:
            return None if session.replica else on_host(state[name])
        team, parts = session.team("replicas"), []
        for key, (replica, _) in replica_slices.items():
            if session.replica == replica == 0:
                parts.append(np.asarray(on_host(state[key])))
            elif session.replica == 0:
                complete(team.send(None, replica, "state"))
                parts.append(complete(team.recv(replica, "state")))
            elif session.replica == replica:
                complete(team.recv(0, "state"))
                complete(team.send(np.asarray(on_host(state[key])), 0, "state"))
        if session.replica:
            return None
        span = next(iter(replica_slices.values())).span
        return parts[0] if span is None else np.concatenate(parts, span.axis)

    def is_held(self, name: str) -> bool:
        """Whether this replica has any of the leaf."""
        return any(
            key in self.optimizer.state for key in self.optimizer.state_parts.get(name, [name])
        )

    def replace(self, name: str, value: Any) -> list[Replacement]:
        """For this replica's parts of the leaf, of which `value` is the whole in host memory."""
        state = self.optimizer.state
        replica_slices = self.optimizer.state_parts.get(name, {name: (0, None)})
        return [
            replace_array(self._weights, state, key, span.take(value) if span else value)
            for key, (_, span) in replica_slices.items()
            if key in state
        ]
