"""Weights into a running pipeline."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pipeactor.core import new_values, trees
from pipeactor.core.new_values import GivenTree
from pipeactor.core.topology import Topology
from pipeactor.frontend.layout import Layout
from pipeactor.frontend.partitioned import CutModel
from pipeactor.params.stage import NewValues, require_unchanged
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.runtime.caller.driver import Driver
from pipeactor.transport.codec.payload import Payload, pack_tree

_VARIABLES = "[0]"
"""Where, in the state of an NNX module's layer, its variables other than Params are."""


async def pack(deployment: Deployment, tree: Any) -> list[Payload]:
    """For each rank, a copy of its stage's part of `tree`, which is shaped like `params()`.

    Raises ValueError or TypeError, naming the leaf, if an array does not fit.
    """
    topology, model = deployment.driver.topology, deployment.model
    by_stage = [NewValues([], [], [], []) for _ in range(topology.stages)]
    by_layer = [by_stage[stage] for stage in deployment.partition.layer_stages]
    if model is None:
        _deal_layers(deployment, tree, by_layer)
    else:
        _deal_model(model, tree, by_layer)
    return by_rank(topology, by_stage)


def by_rank(topology: Topology, by_stage: list[NewValues]) -> list[Payload]:
    payloads = [pack_tree(tuple(values)) for values in by_stage]
    return [payloads[topology.coords(rank)[0]] for rank in range(topology.size)]


def _deal_layers(deployment: Deployment, tree: Any, by_layer: list[NewValues]) -> None:
    catalog, count = deployment.catalog, len(deployment.layers)
    tree = [None] * count if tree is None else tree
    if not isinstance(tree, (list, tuple)):
        kind = type(tree).__name__
        raise TypeError(f"params must be a list with an entry for each layer, not {kind}")
    if len(tree) != count:
        raise ValueError(f"params has {len(tree)} entries, but there are {count} layers")
    arrays = _Arrays()
    for index, (entry, own) in enumerate(zip(catalog.entries, tree, strict=True)):
        leaves = GivenTree(f"params[{index}]", own, jit=entry.jit)
        for info in entry.infos:
            arrays.read(info if info.tie is None else info.tie, leaves, info)
        # Only the layer's own ranks know what it has besides arrays.
        for path, leaf in leaves.rest().items():
            refuse_array(f"{leaves.name}{path}", leaf)
            by_layer[index].statics.append((index, path, leaf))
    sent = set()
    for info in (info for entry in catalog.entries for info in entry.infos):
        key, stage = info if info.tie is None else info.tie, catalog.layer_stages[info.layer]
        if key in arrays.found and (key, stage) not in sent:
            sent.add((key, stage))
            by_layer[info.layer].params.append((info.layer, info.position, arrays.found[key]))


def _deal_model(model: CutModel, tree: Any, by_chunk: list[NewValues]) -> None:
    layout, is_module = model.cut.params, model.model.adapted is not None
    # As for `nnx.update`, a module's State may hold only some of its variables.
    leaves, arrays = GivenTree("params", tree, partial=is_module), _Arrays()
    for leaf in layout.leaves.values():
        arrays.read(leaf.original, leaves, leaf)
    sent = set()
    for chunk, (parts, values) in enumerate(zip(layout.parts, by_chunk, strict=True)):
        for position, part in enumerate(parts):
            if part.leaf in arrays.found and (part, id(values)) not in sent:
                sent.add((part, id(values)))
                values.params.append((chunk, position, part.of(arrays.found[part.leaf])))
    statics = _statics(layout)
    if is_module and (state := model.cut.state) is not None:
        _deal_variables(state, leaves, by_chunk)
        statics |= {p.removeprefix(_VARIABLES): x for p, x in _statics(state).items()}
    for path, leaf in leaves.rest().items():
        refuse_array(f"params{path}", leaf)
        require_unchanged("params", path, leaf, statics)


def _deal_variables(state: Layout, leaves: GivenTree, by_chunk: list[NewValues]) -> None:
    """Training may have changed their types, so the ranks check those."""
    for position, leaf in state.leaves.items():
        path = leaf.path.removeprefix(_VARIABLES)
        if path == leaf.path or (value := leaves.take(path)) is None:
            continue
        name = f"params{path}"
        array = new_values.as_array(name, value)
        for part in state.parts_of(position):
            if part.axis is not None and array.shape != leaf.shape:
                raise ValueError(f"{name} has the shape {leaf.shape}, not {array.shape}")
            piece = value if type(value) in trees.NUMBERS else part.of(array)
            for chunk in state.holders(part):
                by_chunk[chunk].state.append((chunk, state.parts[chunk].index(part), name, piece))


class _Arrays:
    """The new arrays, under a key that the places of a tied leaf share."""

    def __init__(self) -> None:
        self.found: dict[Hashable, Any] = {}
        self._names: dict[Hashable, str] = {}

    def read(self, key: Hashable, leaves: GivenTree, like: Any) -> None:
        if (value := leaves.take(like.path)) is None:
            return
        name = f"{leaves.name}{like.path}"
        array = new_values.fitted(name, value, like)
        first = self._names.setdefault(key, name)
        if not new_values.have_same_bits(self.found.setdefault(key, array), array):
            raise ValueError(
                f"{first} and {name} are tied, but their new values differ; give both the same "
                "value, or None for one of them"
            )


def _statics(layout: Layout) -> dict[str, Any]:
    return GivenTree("", layout.tree({})).rest()


def refuse_array(name: str, leaf: Any, getter: str = "params") -> None:
    if trees.is_numeric(leaf):
        raise ValueError(f"the tree must be shaped like {getter}(), which has no array at {name}")


async def assign(
    driver: Driver, by_rank: Sequence[Payload], on_commit: Callable[[], None] = lambda: None
) -> None:
    """Have all ranks take their new values, in one transaction."""
    await driver.transaction(
        lambda id, _: m.SetParams(id), by_rank.__getitem__, lambda _: on_commit()
    )
