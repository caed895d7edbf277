"""The `Ray` launcher's options."""

from __future__ import annotations

import importlib.util
import logging
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeactor.core import checks
from pipeactor.core.topology import Topology
from pipeactor.launch import environment
from pipeactor.launch.base import Fleet, Launcher
from pipeactor.launch.ray import bundles

_ACCELERATORS = {"gpu": "GPU", "tpu": "TPU"}
_VISIBLE = {"GPU": "CUDA_VISIBLE_DEVICES", "TPU": "TPU_VISIBLE_CHIPS"}

logger = logging.getLogger("pipeactor")


@dataclass(frozen=True)
class Ray(Launcher):
    """Has Ray place and supervise the ranks. It needs the extra `pipeactor[ray]`.

    >>> Pipeline(layers, stages=4, launcher=Ray(resources={"CPU": 4, "GPU": 1}))

    It uses the cluster that `ray.init` has joined, or else calls `ray.init()` itself and shuts
    that down at close. Tensors and commands travel on pipeactor's own channels.

    Args:
        resources: What each rank reserves. By default one CPU, and `devices` GPUs or TPU chips
            if `platform` names them.
        platform: "cpu", "gpu" or "tpu", unless JAX_PLATFORMS is set in `env` or on the node. By
            default it follows `resources`.
        env: Environment variables for the ranks, on top of those that Ray gives its workers. It
            cannot change which GPUs or TPU chips Ray has assigned to a rank.
        num_slices: How many TPU slices one stage replica spans. It must divide `shards`.
    """

    resources: Mapping[str, float] | None = None
    platform: str | None = None
    env: Mapping[str, str] | None = None
    num_slices: int = 1

    def __post_init__(self) -> None:
        environment.check_platform(self.platform)
        object.__setattr__(self, "env", environment.checked_env(self.env))
        object.__setattr__(self, "resources", _checked_resources(self.resources))
        if checks.integer("num_slices", self.num_slices) > 1 and self._platform() != "tpu":
            raise ValueError(
                f"num_slices={self.num_slices} counts TPU slices, but the platform is "
                f"{self._platform()!r}"
            )

    def _platform(self) -> str:
        reserved = (name for name, key in _ACCELERATORS.items() if key in (self.resources or ()))
        return self.platform or next(reserved, "tpu" if self.num_slices > 1 else "cpu")

    def _uses_accelerators(self) -> bool:
        return environment.chosen_platform(self.env or {}, self._platform()) != "cpu"

    def _ranks_env(self, demand: Mapping[str, float]) -> dict[str, str]:
        """`env`, without what would take a rank off the accelerators that it has reserved."""
        env = dict(self.env or {})
        for resource, name in _VISIBLE.items():
            if resource in demand and env.pop(name, None) is not None:
                logger.warning(
                    f"Ray(env=...) has {name}, which is ignored: Ray assigns each rank its "
                    f"{resource}s. To keep Ray off some of them, set it for `ray start`"
                )
        return env

    def _demand(
        self, devices: int, nodes: Sequence[bundles.Resources] | None = None
    ) -> dict[str, float]:
        """What one rank reserves. How many devices a TPU chip has shows only from the `nodes`."""
        demand = dict(self.resources or {"CPU": 1.0})
        platform = environment.chosen_platform(self.env or {}, self._platform())
        if key := _ACCELERATORS.get(platform or ""):
            needed = bundles.tpus_for(nodes or (), devices) if key == "TPU" else devices
            amount = demand.setdefault(key, needed)
            if math.ceil(amount) < needed and (key != "TPU" or nodes is not None):
                raise ValueError(
                    f"devices={devices}, but resources has only {amount:g} {key} of {needed}"
                )
        return demand

    async def _open(self, topology: Topology, devices: int) -> Fleet:
        if topology.shards % self.num_slices:
            raise ValueError(f"num_slices={self.num_slices} must divide shards={topology.shards}")
        demand = self._demand(devices)
        if topology.shards > 1 and demand.get("GPU", 1) < 1:
            raise ValueError("shards cannot share a GPU, so resources must give each a whole one")
        if importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError("pa.Ray needs Ray: pip install 'pipeactor[ray]'", name="ray")
        from pipeactor.launch.ray.fleet import RayFleet

        return await RayFleet.open(self, topology, devices, demand)


def _checked_resources(resources: Any) -> dict[str, float] | None:
    if resources is None:
        return None
    if not isinstance(resources, Mapping):
        raise TypeError(f"resources must be a dict like {{'GPU': 1}}, not {resources!r}")
    for name, amount in resources.items():
        is_number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
        if not (isinstance(name, str) and is_number):
            raise TypeError(f"resources must map names to numbers, but has {name!r}: {amount!r}")
        if not 0 <= amount < math.inf:
            raise ValueError(f"resources[{name!r}] must be finite and at least 0, not {amount}")
        if name in _ACCELERATORS.values() and amount > 1 and amount % 1:
            raise ValueError(f"resources[{name!r}] must be whole if it is above 1, not {amount}")
    if not any(resources.values()):
        raise ValueError(f"resources must reserve something, like {{'CPU': 0.1}}, not {resources}")
    return {name: float(amount) for name, amount in resources.items() if amount}
