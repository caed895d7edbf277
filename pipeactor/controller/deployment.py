"""A model on a cluster: its cut, and getting the layers to the ranks that own them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeactor.api import options
from pipeactor.compute.catalog import Catalog, Entry
from pipeactor.controller.driver import Cluster
from pipeactor.core import layer as layer_module
from pipeactor.core.layer import Layer
from pipeactor.protocol import messages as m
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.worker.training import TrainConfig


@dataclass(frozen=True)
class Worker:
    """One rank's process. `layers` holds the indices of its layers."""

    rank: int
    stage: int
    replica: int
    shard: int
    pid: int
    host: str
    layers: list[int]


class Deployment:
    """Chunk i has `counts[i]` layers, and lives on the stage `piece_stages[i]`."""

    catalog: Catalog

    def __init__(
        self,
        cluster: Cluster,
        layers: Sequence[Layer],
        counts: Sequence[int],
        chunk_stages: Sequence[int],
        seed: int,
        train_config: TrainConfig | None,
    ) -> None:
        self.cluster, self.layers, self.train_config = cluster, layers, train_config
        self.counts, self.chunk_stages, self.seed = list(counts), list(chunk_stages), seed
        self.workers: list[Worker] = []
        self.compare_inits = False
        """Whether a replacement will rely on `init` giving the same parameters again."""
        self._entries: dict[int, Entry] = {}
        self._checksums: dict[int, int] = {}

    @property
    def layer_stages(self) -> list[int]:
        pairs = zip(self.chunk_stages, self.counts, strict=True)
        return [stage for stage, count in pairs for _ in range(count)]

    def layers_of(self, stage: int) -> list[int]:
        return [index for index, owner in enumerate(self.layer_stages) if owner == stage]

    def ranks_with(self, chunk: int, replica: int) -> list[int]:
        topology = self.cluster.topology
        return topology.peers(topology.rank(self.chunk_stages[chunk], replica), "shards")

    def ship(self, indices: Iterable[int]) -> Payload:
        layers = {index: self.layers[index] for index in indices}
        try:
            return self.cluster.ship((layers, self.train_config), "the layers")
        except TypeError:
            for index, layer in layers.items():
                self.cluster.ship(layer, layer_module.describe(index, layer))
            if self.train_config is not None:
                self.cluster.ship(self.train_config.objective, "loss")
                self.cluster.ship(self.train_config.optimizer, "optimizer")
            raise

    async def load(self, ranks: Sequence[int]) -> None:
        """Give these ranks their layers, and then tell every rank about the whole model."""
        cluster, topology = self.cluster, self.cluster.topology
        shipment = functools.lru_cache(1)(lambda stage: self.ship(self.layers_of(stage)))
        request = (options.bounds(self.counts), self.chunk_stages, self.seed, self.compare_inits)
        answers = await cluster.ask(
            lambda id, _: m.Load(id, *request), ranks, lambda r: shipment(topology.coords(r)[0])
        )
        shipment.cache_clear()
        for entries, checksums in answers.values():
            self._entries.update(entries)
            self._compare(checksums)
        entries = [self._entries[index] for index in range(len(self.layers))]
        self.catalog = Catalog(entries, self.layer_stages)
        if self.train_config is not None:
            self.catalog.check_differentiable()
        payload = payloads.pack_tree(entries)
        await cluster.ask(lambda id, _: m.Link(id), payload=lambda _: payload)
        await cluster.share_memory(ranks)
        self.workers = [self._worker(cluster.roster.members[rank]) for rank in cluster.ranks]

    def _compare(self, checksums: Mapping[int, int]) -> None:
        for index, checksum in checksums.items():
            if self._checksums.setdefault(index, checksum) != checksum:
                raise ValueError(
                    f"the init of {layer_module.describe(index, self.layers[index])} gave "
                    "different parameters in different processes; it must depend on its key alone"
                )

    def _worker(self, hello: m.Hello) -> Worker:
        stage, replica, shard = self.cluster.topology.coords(hello.rank)
        layers = self.layers_of(stage)
        return Worker(hello.rank, stage, replica, shard, hello.pid, hello.host, layers)

    def by_layer(self, shares: Iterable[Mapping[int, Any]]) -> list[Any]:
        """One list from each stage's dict by layer."""
        merged = {index: value for share in shares for index, value in share.items()}
        return [merged[index] for index in range(len(self.layers))]
