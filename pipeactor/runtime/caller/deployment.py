"""The caller's view of a running model: it sends each stage its layers, and fetches weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeactor.core import layer as layer_module
from pipeactor.frontend import weight_sizes
from pipeactor.frontend.layer_summary import LayerSummary, require_differentiable
from pipeactor.frontend.layout import ParamLayout
from pipeactor.frontend.partitioned_model import PartitionedModel
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.plan.partition import Partition
from pipeactor.plan.profile import Device, Weight
from pipeactor.plan.strategy import Strategy
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller import startup
from pipeactor.runtime.caller.driver import Driver
from pipeactor.runtime.caller.inits import InitComparison
from pipeactor.transport.codec.payload import pack_tree
from pipeactor.transport.codec.shared_memory import SharedMemoryPool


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
    """A `PartitionedModel` on its ranks.

    Attributes:
        layout: Where the parameters live, once the ranks have been loaded.
        compare_inits: Whether a replacement will rely on `init` giving the same parameters again.
        step_count: The number of updates applied so far.
        loads: How often ranks have been loaded. A new rank knows nothing of earlier batches.
        devices: What each stage runs on.
        strategy: The plan of the latest step, or else of the example.
        pool: Memory shared with the ranks, or None where ZeroMQ frames have to do.
    """

    layout: ParamLayout

    def __init__(
        self,
        driver: Driver,
        seed: int,
        train_config: TrainConfig | None,
        mesh: Mapping[str, int] | None,
    ) -> None:
        self.driver, self.seed, self.train_config, self.mesh = driver, seed, train_config, mesh
        self.workers: list[Worker] = []
        self.compare_inits, self.max_batch, self.step_count = False, 1, 0
        self.pool: SharedMemoryPool | None = None
        self.loads = 0

    def place(
        self,
        model: PartitionedModel,
        partition: Partition,
        devices: Sequence[Device],
        strategy: Strategy | None = None,
        weights: tuple[Weight, ...] | None = None,
    ) -> None:
        """Take a cut, for ranks that have loaded nothing yet."""
        self.model, self.partition = model, partition
        self.devices, self.strategy, self._weights = devices, strategy, weights
        self.example_strategy = strategy
        self.layers, self.route = model.layers, model.route
        if model.graphs is not None and model.graphs.server is not None:
            self.driver.make_graph = model.graphs.server.answer
        self._summaries: dict[int, LayerSummary] = {}
        self._inits = InitComparison()
        self.ranks_with = functools.cache(self._ranks_with)
        config, topology = self.train_config, self.driver.topology
        self.may_stack = config is not None and config.may_stack(topology, self.layers)

    def weights(self) -> tuple[Weight, ...]:
        """Once the ranks have been loaded. Their readers are the chunks."""
        if self._weights is None:
            summaries, chunks = self.by_layer([self._summaries]), range(self.partition.chunks)
            found = weight_sizes.of_layers(self.layout, summaries, self.mesh, self.train_config)
            counts = [len(self.partition.layers(chunk)) for chunk in chunks]
            self._weights = weight_sizes.regrouped(found, counts)
        return self._weights

    @property
    def has_room_for_a_copy(self) -> bool:
        """Whether the plan leaves each CPU stage the memory for a save in the background."""
        return self.strategy is None or all(
            device.platform != "cpu" or used.total + used.weights + used.optimizer <= device.memory
            for device, used, *_ in self.strategy.stages
        )

    def _ranks_with(self, chunk: int, replica: int) -> list[int]:
        topology = self.driver.topology
        return topology.peers(topology.rank(self.partition.chunk_stages[chunk], replica), "shards")

    def ship(self, stage: int) -> tuple[bytes, list[Any]] | int:
        """All the code that a stage needs, pickled as one so that its objects stay shared."""
        fleet, config = self.driver.fleet, self.train_config
        layers = {index: self.layers[index] for index in self.partition.layers_on(stage)}
        if fleet.shelf is None:
            layers = {index: self.model.portable_layer(index) for index in layers}
            config = config and self.model.portable_config(config)
        try:
            code = self.partition, layers, self.model.layouts, config, self.model.graphs
            return startup.ship(fleet, code, "the layers")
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

        def load(id: int, rank: int) -> m.Load:
            stage, plan = topology.coords(rank)[0], self.strategy
            frugal = plan is not None and plan.settings[plan.chunk_stages.index(stage)].frugal
            memory = int(min(self.devices[stage].memory, 2**62))
            return m.Load(id, self.seed, self.compare_inits, self.max_batch, memory, frugal)

        answers = await driver.ask(
            load,
            ranks,
            lambda rank: shipment(topology.coords(rank)[0]),
        )
        shipment.cache_clear()
        for own, fingerprints in answers.values():
            self._summaries.update(own)
            self._inits.add(fingerprints, self.layers)
        summaries = self.by_layer([self._summaries])
        self.layout = self.model.layouts.param_layout(summaries)
        if self.train_config is not None:
            require_differentiable(summaries)
        payload = pack_tree(summaries)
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
            opened = await self.driver.ask(lambda id, _: m.OpenPool(id, pool.address), ranks)
            if not all(opened.values()):
                pool.close()  # it lends no more blocks

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()

    def _worker(self, hello: m.Hello) -> Worker:
        stage, replica, shard = self.driver.topology.coords(hello.rank)
        layers = self.partition.layers_on(stage)
        leaves = self.layout.paths(layers)
        return Worker(hello.rank, stage, replica, shard, hello.pid, hello.host, layers, leaves)

    async def params(self) -> Any:
        """As the user gave them: a list by layer, or a model's own tree."""
        ranks = [worker.rank for worker in self.workers if worker.replica == 0]

        async def fetch(state: bool) -> list[Any]:
            answers = await self.driver.ask(lambda id, _: m.Params(id, state), ranks)
            return self.by_layer(answers.values())

        params = await fetch(False)
        return self.model.join_params(params, await fetch(True) if self.model.variables else [])

    def gradients(self, answers: Iterable[Mapping[int, Any]]) -> Any:
        """Each stage's gradients by layer, as a tree like the parameters."""
        return self.model.join_gradients(self.by_layer(answers))

    def by_layer(self, answers: Iterable[Mapping[int, Any]]) -> list[Any]:
        """One list from each stage's dict by layer."""
        merged = {index: value for answer in answers for index, value in answer.items()}
        return [merged[index] for index in range(len(self.layers))]
