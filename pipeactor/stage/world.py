"""Starting JAX in a rank: its settings, its devices, and its stage's `jax.distributed` world."""

from __future__ import annotations

import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pipeactor.compute.placement import Placement
from pipeactor.core import compat, settings
from pipeactor.core.sharding import MODEL_AXIS, this_stage
from pipeactor.core.topology import Topology
from pipeactor.protocol.messages import Setup
from pipeactor.stage import shared_cache
from pipeactor.transport.codec.mesh import StageMesh
from pipeactor.transport.pulls.bulk import BulkTransport
from pipeactor.transport.sockets import addresses

logger = logging.getLogger("pipeactor")

_SHUTDOWN_SECONDS = 1.5

Gather = Callable[[Any], list[Any]]


class World:
    """A rank's JAX. `own_process` is False for a rank that lives in its caller's process.

    Attributes:
        host: The one address that JAX's servers listen on.
    """

    def __init__(self, rank: int, host: str, own_process: bool, bulk: BulkTransport) -> None:
        self._rank, self.host, self.own_process = rank, host, own_process
        self._bulk = bulk
        self.placement: Placement | None = None
        self._reservation: socket.socket | None = None

    def reserve(self) -> str:
        """An address for JAX's coordinator, which cannot bind port 0 and report the result.

        The port stays bound here, so that nobody else gets it; gRPC shares it by SO_REUSEPORT.
        """
        self._reservation = socket.socket(addresses.family(self.host))
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reservation.bind((self.host, 0))
        return addresses.join_address(self.host, self._reservation.getsockname()[1])

    def start(self, setup: Setup, topology: Topology, gather_shards: Gather) -> None:
        if self.own_process:
            self._configure_process(setup, topology, gather_shards)
        local = _local_devices()
        if len(local) < setup.devices:
            raise ValueError(
                f"devices={setup.devices}, but rank {self._rank} has only {len(local)}: {local}"
            )
        if not self.own_process:
            first = self._rank * setup.devices
            devices = [local[(first + i) % len(local)] for i in range(setup.devices)]
        elif setup.world is None:
            devices = local[: setup.devices]
        else:
            processes = _processes_by_shard(topology.coords(self._rank)[2])
            devices = [d for p in processes for d in jax.local_devices(p)[: setup.devices]]
        self.placement = Placement(devices, setup.mesh)
        this_stage.mesh = self.placement.mesh
        self._bulk.device = self.placement.device
        if len(devices) > 1:
            self._bulk.mesh = StageMesh(self.placement.mesh, self.placement.move)

    def _configure_process(self, setup: Setup, topology: Topology, gather_shards: Gather) -> None:
        if os.path.isdir(setup.script_folder) and setup.script_folder not in sys.path:
            sys.path.append(setup.script_folder)
        if setup.log_level < logging.WARNING:
            logging.basicConfig(level=setup.log_level)
        settings.apply_to_process(setup.settings)
        settings.apply_cache_to_process(setup.cache)
        # The compute thread waits for each program anyway; another hand-off only adds latency.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        if setup.devices > 1 or setup.world is not None:
            jax.config.update("jax_num_cpu_devices", setup.devices)
        if setup.world is not None:
            stage, replica, shard = topology.coords(self._rank)
            shared_cache.use_together(f"stage-{stage}-replica-{replica}", shard == 0, gather_shards)
            self._join(setup.world, topology)

    def _join(self, coordinator: str, topology: Topology) -> None:
        # The service would swallow SIGTERM, by which schedulers end a process.
        jax.config.update("jax_enable_preemption_service", False)
        # gRPC would send this traffic to the user's HTTP proxy, and wait there.
        exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        leader = addresses.split_address(coordinator)[0]
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [exempt, leader]))  # noqa: SIM112
        jax.config.update("jax_check_proxy_envs", False)
        jax.distributed.initialize(
            coordinator,
            num_processes=topology.shards,
            process_id=topology.coords(self._rank)[2],
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
        compat.listen_for_gloo_on(self.host)

    def stop(self) -> None:
        if not (self.own_process and jax.distributed.is_initialized()):
            return
        thread = threading.Thread(target=jax.distributed.shutdown, daemon=True)
        thread.start()
        thread.join(_SHUTDOWN_SECONDS)
        if thread.is_alive():
            logger.warning("jax.distributed did not shut down in %g s; ending", _SHUTDOWN_SECONDS)


def _processes_by_shard(shard: int) -> list[int]:
    """Each shard's `jax.process_index()`, which on a TPU is its host's place in the slice."""
    devices = jax.devices()
    world = Placement(devices)
    ours = world.put(np.full(len(devices), shard, np.int32), world.laid_out(((MODEL_AXIS,),)))
    shards = np.asarray(world.local(ours)).tolist()
    by_shard = {shard: device.process_index for shard, device in zip(shards, devices, strict=True)}
    return [by_shard[shard] for shard in sorted(by_shard)]


def _local_devices() -> list[Any]:
    """JAX skips "cuda" in silence on a machine without a GPU, even if it was asked for."""
    platforms = jax.config.values["jax_platforms"] or ""
    if platforms.partition(",")[0] == "cuda":
        try:
            return jax.local_devices(backend="cuda")
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"JAX_PLATFORMS={platforms} asks for a GPU, but JAX can use none here: {error}"
            ) from error
    return jax.local_devices()
