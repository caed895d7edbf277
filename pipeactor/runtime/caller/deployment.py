"""A model on its ranks: getting the layers to the stages that own them, and data to the chunks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeactor.compute.catalog import Catalog, Entry
from pipeactor.core import layer as layer_module
from pipeactor.core.layer import Layer
from pipeactor.frontend.partitioned import CutModel
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.partition import Partition
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller import startup
from pipeactor.runtime.caller.driver import Driver
from pipeactor.runtime.caller.inits import InitComparison
from pipeactor.transport.codec.payload import pack_tree
from pipeactor.transport.codec.shared_memory import SharedMemoryPool

Route = Callable[[Any, bool], Mapping[int, Any]]
"""From an input, and whether it is for training, to a tree for each edge from the caller."""


def to_first_chunk(x: Any, train: bool) -> dict[int, Any]:
    """The route of a list of layers."""
    return {0: x}


@dataclass(frozen=True)
class Worker:
    """One rank's process.

    Attributes:
        layers: The indices of its layers, or of its chunks of a `Model`.
        leaves: The paths in `params()` of the parameters that it holds, whole or in part.
    """

    rank: int
    stage: int
    replica: int
    shard: int
    pid: int
    host: str
    layers: list[int]
    leaves: list[str] = field(default_factory=list, repr=False)


class Deployment:
    """The layers, where they go, and what the ranks have made of them.

    Attributes:
        model: The `Model` whose chunks the layers are, if they are not the user's own.
        compare_inits: Whether a replacement will rely on `init` giving the same parameters again.
        step_count: The number of updates applied so far.
        loads: How often ranks have been loaded. A new rank knows nothing of earlier batches.
        pool: Memory shared with the ranks, or None where ZeroMQ frames have to do.
    """

    catalog: Catalog

    def __init__(self, driver: Driver, seed: int, train_config: TrainConfig | None) -> None:
        self.driver, self.seed, self.train_config = driver, seed, train_config
        self.workers: list[Worker] = []
        self.compare_inits, self.max_batch, self.step_count = False, 1, 0
        self.pool: SharedMemoryPool | None = None
        self.loads = 0

    def place(self, layers: Sequence[Layer], partition: Partition, model: CutModel | None) -> None:
        """Take a cut, for ranks that have loaded nothing yet."""
        self.layers, self.partition, self.model = layers, partition, model
        self.route: Route = to_first_chunk if model is None else model.route
        self._entries: dict[int, Entry] = {}
        self._inits = InitComparison()
        self.ranks_with = functools.cache(self._ranks_with)
        self.may_stack = (
            self.train_config is not None
            and self.train_config.stack != 1
            and self.driver.topology.shards == 1
            and all(layer.jit and layer.state is None for layer in layers)
        )

    def _ranks_with(self, chunk: int, replica: int) -> list[int]:
        topology = self.driver.topology
        return topology.peers(topology.rank(self.partition.chunk_stages[chunk], replica), "shards")

    def ship(self, stage: int) -> bytes | int:
        fleet, config = self.driver.fleet, self.train_config
        layers = {index: self.layers[index] for index in self.partition.layers_on(stage)}
        try:
            return startup.ship(fleet, (self.partition, layers, config), "the layers")
        except TypeError:
            for index, layer in layers.items():
                startup.ship(fleet, layer, layer_module.describe(index, layer))
            if config is not None:
                startup.ship(fleet, config.objective, "loss")
                startup.ship(fleet, config.optimizer, "optimizer")
            raise

    async def load(self, ranks: Sequence[int], *, recovering: bool = False) -> None:
        """Give these ranks their layers, and then tell every rank about the whole model."""
        driver, topology = self.driver, self.driver.topology
        self.loads += 1
        shipment = functools.lru_cache(1)(lambda stage: pack_tree((self.ship(stage),)))
        answers = await driver.ask(
            lambda id, _: m.Load(id, self.seed, self.compare_inits, self.max_batch),
            ranks,
            lambda rank: shipment(topology.coords(rank)[0]),
        )
        shipment.cache_clear()
        for entries, fingerprints in answers.values():
            self._entries.update(entries)
            self._inits.add(fingerprints, self.layers)
        entries = self.by_layer([self._entries])
        self.catalog = Catalog(entries, self.partition.layer_stages)
        if self.train_config is not None:
            self.catalog.check_differentiable()
        payload = pack_tree(entries)
        rounded = sorted(self._inits.rounded)
        await driver.ask(
            lambda id, _: m.Finalize(id, recovering, rounded), payload=lambda _: payload
        )
        await self._share_memory(ranks)
        self.workers = [self._worker(driver.controller.roster.members[r]) for r in driver.ranks]

    async def _share_memory(self, ranks: Sequence[int]) -> None:
        topology = self.driver.topology
        if not self.driver.fleet.on_one_host or topology.shards > 1:
            return
        if self.pool is None and len(ranks) == topology.size:
            with contextlib.suppress(OSError):
                self.pool = SharedMemoryPool()
        if (pool := self.pool) is not None:
            opened = await self.driver.ask(lambda id, _: m.OpenPool(id, pool.path), ranks)
            if not all(opened.values()):
                pool.close()  # it lends no more blocks

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()

    def _worker(self, hello: m.Hello) -> Worker:
        stage, replica, shard = self.driver.topology.coords(hello.rank)
        layers = self.partition.layers_on(stage)
        if self.model is None:
            leaves = [info.path_in_list for i in layers for info in self._entries[i].infos]
        else:
            leaves = self.model.cut.params.paths(layers)
        return Worker(hello.rank, stage, replica, shard, hello.pid, hello.host, layers, leaves)

    async def params(self) -> Any:
        """As the user gave them: a list by layer, or a model's own tree."""
        ranks = [worker.rank for worker in self.workers if worker.replica == 0]

        async def fetch(state: bool) -> list[Any]:
            shares = await self.driver.ask(lambda id, _: m.Params(id, state), ranks)
            return self.by_layer(shares.values())

        if self.model is None:
            return await fetch(False)
        cut, adapted = self.model.cut, self.model.model.adapted
        params = cut.params.join_chunks(await fetch(False))
        if adapted is None or cut.state is None:
            return params
        state = cut.state.join_chunks([own["arrays"] for own in await fetch(True)])
        return adapted.variables(params, state)

    def gradients(self, shares: Iterable[Mapping[int, Any]]) -> Any:
        """Each stage's gradients by layer, as a tree like the parameters."""
        found = self.by_layer(shares)
        return found if self.model is None else self.model.cut.params.join_chunks(found, False)

    def by_layer(self, shares: Iterable[Mapping[int, Any]]) -> list[Any]:
        """One list from each stage's dict by layer."""
        merged = {index: value for share in shares for index, value in share.items()}
        return [merged[index] for index in range(len(self.layers))]
