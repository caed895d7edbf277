"""A pipeline's placement group, and the actors in it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeactor.core.topology import Topology
from pipeactor.errors import PipelineClosed
from pipeactor.launch import caller, output
from pipeactor.launch.base import ExitInfo, Fleet
from pipeactor.launch.environment import Assignment, Slice
from pipeactor.launch.process import STDERR_LINES
from pipeactor.launch.ray import bundles, connection
from pipeactor.launch.ray.supervisor import Supervisor
from pipeactor.launch.waiting import until
from pipeactor.transport.sockets import addresses, token
from pipeactor.transport.sockets.auth import SocketAuth

if TYPE_CHECKING:
    from pipeactor.launch.ray.launcher import Ray

_EXIT_INFO_SECONDS = 0.4
_KILL_SECONDS = 1.0
_RECHECK_SECONDS = 1.0
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


@dataclass
class _Member:
    actor: Any
    address: Any
    """Ray's reference to the rank's host address."""
    task: asyncio.Task[None] | None = None
    stderr: deque[str] = field(default_factory=lambda: deque(maxlen=STDERR_LINES))
    exit_info: ExitInfo | None = None


class RayFleet(Fleet):
    """The ranks of one pipeline on Ray."""

    def __init__(
        self, launcher: Ray, topology: Topology, devices: int, demand: dict[str, float]
    ) -> None:
        self._launcher, self._topology = launcher, topology
        self._devices, self._demand = devices, demand
        self._import_path = [os.path.abspath(folder) for folder in sys.path]
        self._group: Any = None
        self._bundle_of: list[int] = []
        self._members: dict[int, _Member] = {}
        self._closed = False
        self._env = launcher._ranks_env(demand)
        self._cleanup = contextlib.ExitStack()

    @classmethod
    async def open(cls, *options: Any) -> RayFleet:
        fleet = cls(*options)
        try:
            await connection.acquire(fleet)
            # Every node reaches Ray's head, so the route to it is our best address for them.
            head = ray.get_runtime_context().gcs_address.rpartition(":")[0]
            fleet.auth = SocketAuth(token.fresh(), host=addresses.route_to(addresses.resolve(head)))
        except BaseException:
            connection.release(fleet)
            raise
        if fleet._launcher._uses_accelerators():
            caller.warn_if_on_accelerator()
            fleet._cleanup.enter_context(caller.on_cpu())
        return fleet

    async def start(self, ranks: Sequence[int], coordinator: str) -> None:
        await self._end([self._members.pop(rank) for rank in ranks if rank in self._members], 0.0)
        if first := self._group is None:
            await self._reserve()
        self._check_open()
        for rank in ranks:
            actor = self._new_actor(rank)
            member = self._members[rank] = _Member(actor, actor.address.remote(coordinator))
            member.task = asyncio.create_task(self._supervise(rank, member, coordinator))
        # A node that was lost may well be replaced, so a restart waits for one.
        await self._while_possible([self._members[rank].address for rank in ranks], check=first)

    async def resize(
        self, topology: Topology, moves: Mapping[int, int], gone: Sequence[int]
    ) -> None:
        """Fewer ranks keep the bundles of those that are left. More need a new placement group."""
        members, self._members, self._topology = list(self._members.values()), {}, topology
        await self._end(members, 0.0)
        if len(moves) == topology.size and len(self._bundle_of) > max(moves):
            self._bundle_of = [self._bundle_of[old] for old in sorted(moves, key=moves.__getitem__)]
        elif (group := self._group) is not None:
            self._group, self._bundle_of = None, []
            await asyncio.to_thread(ray.util.remove_placement_group, group)

    async def _reserve(self) -> None:
        totals = [node["Resources"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
        self._demand = self._launcher._demand(self._devices, totals)
        nodes = await self._possible_nodes()
        count = bundles.ranks_per_bundle(
            [n["Resources"] for n in nodes], self._demand, self._topology
        )
        bundle = {name: amount * count for name, amount in self._demand.items()}
        self._group = ray.util.placement_group([bundle] * (self._topology.size // count), "PACK")
        await self._while_possible([self._group.ready()])
        table = await asyncio.to_thread(ray.util.placement_group_table, self._group)
        places = {node["NodeID"]: _place(node) for node in await self._possible_nodes()}
        # Bundles are all alike, so neighbouring ranks can have those that lie closest together.
        node_of = table["bundles_to_node_id"]
        order = sorted(node_of, key=lambda index: places.get(node_of[index], ()))
        self._bundle_of = [index for index in order for _ in range(count)]

    async def _possible_nodes(self) -> list[dict[str, Any]]:
        self._check_open()
        nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
        self._check_open()
        bundles.check_possible([n["Resources"] for n in nodes], self._demand, self._topology.size)
        return nodes

    async def _while_possible(self, references: list[Any], *, check: bool = True) -> None:
        """Wait for Ray to schedule these, unless `check` finds the nodes that it needs gone."""
        scheduled = asyncio.gather(*references, return_exceptions=True)
        try:
            while not (await asyncio.wait([scheduled], timeout=_RECHECK_SECONDS))[0]:
                self._check_open()
                if check:
                    await self._possible_nodes()
        finally:
            scheduled.cancel()
            await asyncio.gather(scheduled, return_exceptions=True)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise PipelineClosed("the pipeline is closed")

    def _new_actor(self, rank: int) -> Any:
        custom = dict(self._demand)
        options = {option: custom.pop(name, 0) for name, option in _OPTIONS.items()}
        where = PlacementGroupSchedulingStrategy(self._group, self._bundle_of[rank])
        actor_class = ray.remote(**options, resources=custom, max_restarts=0)(Supervisor)
        return actor_class.options(scheduling_strategy=where).remote()

    async def _supervise(self, rank: int, member: _Member, coordinator: str) -> None:
        try:
            await member.address
            settings = (self._env, self._launcher._platform(), await self._assignment(rank))
            await member.actor.start.remote(
                rank, coordinator, *settings, self.auth.token, self._import_path, self._owns_chips()
            )
            while member.exit_info is None:
                lines, member.exit_info = await member.actor.news.remote()
                for stream, line in lines:
                    output.show(rank, stream, line)
                    if stream == output.STDERR:
                        member.stderr.append(line)
        except Exception as error:
            member.exit_info = ExitInfo(None, [*member.stderr, f"Its Ray actor failed: {error}"])
        if self._members.get(rank) is member:  # else it was we who ended it
            self.on_exit(rank)

    async def _assignment(self, rank: int) -> Assignment:
        slices, shards, part = self._launcher.num_slices, self._topology.shards, None
        if slices > 1:
            leader = await self._members[rank - rank % shards].address
            part = Slice(leader, slices, rank % shards * slices // shards)
        gpus, stage_gpus = await self._gpus(rank) if "GPU" in self._demand else ((), ())
        return Assignment(
            self._devices,
            gpus=gpus,
            stage_gpus=stage_gpus,
            gpu_share=min(self._demand.get("GPU", 1.0), 1.0),
            threads=math.ceil(self._demand.get("CPU", 1)),
            slice=part,
        )

    def _owns_chips(self) -> bool:
        """Whether each rank is a TPU slice of its own, and not a host among a slice's hosts."""
        return "TPU" in self._demand and self._topology.shards == self._launcher.num_slices

    async def _gpus(self, rank: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What Ray has assigned to the rank, and to all shards of its stage on the same node."""
        shards = self._topology.peers(rank, "shards")
        found = await asyncio.gather(*(self._members[r].actor.gpus.remote() for r in shards))
        node, own = found[shards.index(rank)]
        return own, tuple(gpu for where, gpus in found if where == node for gpu in gpus)

    async def exit_info(self, rank: int) -> ExitInfo:
        if (member := self._members.get(rank)) is None:
            return ExitInfo()
        await until(lambda: member.exit_info is not None, _EXIT_INFO_SECONDS)
        return member.exit_info or ExitInfo(None, list(member.stderr))

    async def close(self, grace: float) -> None:
        self._closed = True
        members, self._members = list(self._members.values()), {}
        try:
            await self._end(members, grace)
            if self._group is not None and ray.is_initialized():
                await asyncio.to_thread(ray.util.remove_placement_group, self._group)
        finally:
            self._cleanup.close()
            await connection.release(self)

    async def _end(self, members: Sequence[_Member], grace: float) -> None:
        def over() -> bool:
            return all(member.exit_info is not None for member in members)

        tasks = [member.task for member in members if member.task is not None]
        try:
            # After the user's ray.shutdown(), a call to Ray would start a new cluster.
            if not await until(over, grace) and ray.is_initialized():
                for member in members:
                    member.actor.kill.remote()
                await until(over, _KILL_SECONDS)
        finally:
            for task in tasks:
                task.cancel()
            for member in members if ray.is_initialized() else ():
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.kill(member.actor)
        await asyncio.gather(*tasks, return_exceptions=True)


def _place(node: dict[str, Any]) -> tuple[Any, ...]:
    """Sorts the hosts of a TPU slice together, and in their own order."""
    labels = node.get("Labels", {})
    worker = labels.get("ray.io/tpu-worker-id", "")
    return labels.get("ray.io/tpu-slice-name", ""), len(worker), worker, node["NodeID"]
