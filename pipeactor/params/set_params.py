"""The caller's side of `set_params`: checking the new weights, and sending each stage its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pipeactor.core import new_values, trees
from pipeactor.core.new_values import GivenTree
from pipeactor.core.topology import Topology
from pipeactor.frontend.layout import ParamLayout
from pipeactor.frontend.nnx import VARIABLES_PATH
from pipeactor.params.stage import NewValues, require_unchanged
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.runtime.caller.driver import Driver
from pipeactor.transport.codec.payload import Payload, pack_tree


async def pack(deployment: Deployment, tree: Any) -> list[Payload]:
    """For each rank, a copy of its stage's part of `tree`, which is shaped like `params()`.

    Raises ValueError or TypeError, naming the leaf, if an array does not fit.
    """
    topology, model, layout = deployment.driver.topology, deployment.model, deployment.layout
    layer_stages = deployment.partition.layer_stages
    by_stage = [NewValues([], [], [], []) for _ in range(topology.stages)]
    by_layer = [by_stage[stage] for stage in layer_stages]
    given = model.split_params(tree)
    arrays = _take_arrays(layout, given)
    for part, locations in layout.on_stages(layer_stages).items():
        for stage, location in locations.items() if part.leaf in arrays else ():
            by_stage[stage].params.append((*location, part.of(arrays[part.leaf])))
    if model.variables is not None:
        _take_variables(model.variables, given[0], by_layer)
    statics = model.static_leaves()
    for layer, leaves in enumerate(given):
        for path, leaf in leaves.rest().items():
            refuse_array(f"{leaves.name}{path}", leaf)
            if statics is None:
                by_layer[layer].statics.append((layer, path, leaf))
            else:
                require_unchanged(leaves.name, path, leaf, statics)
    return by_rank(topology, by_stage)


def by_rank(topology: Topology, by_stage: list[NewValues]) -> list[Payload]:
    payloads = [pack_tree(tuple(values)) for values in by_stage]
    return [payloads[topology.coords(rank)[0]] for rank in range(topology.size)]


def _take_arrays(layout: ParamLayout, given: Sequence[GivenTree]) -> dict[int, Any]:
    """The new value of each leaf that has one, by the number of its original."""
    arrays: dict[int, Any] = {}
    names: dict[int, str] = {}
    for leaf in layout.leaves.values():
        if (value := given[leaf.layer or 0].take(leaf.path)) is None:
            continue
        name = f"params{leaf.full_path}"
        array = new_values.fitted(name, value, leaf)
        first = names.setdefault(leaf.original, name)
        if not new_values.have_same_bits(arrays.setdefault(leaf.original, array), array):
            raise ValueError(
                f"{first} and {name} are tied, but their new values differ; give both the same "
                "value, or None for one of them"
            )
    return arrays


def _take_variables(state: ParamLayout, given: GivenTree, by_layer: list[NewValues]) -> None:
    """An NNX module's other variables. Training may change their types, so the ranks check them."""
    for number, leaf in state.leaves.items():
        path = leaf.path.removeprefix(VARIABLES_PATH)
        if path == leaf.path or (value := given.take(path)) is None:
            continue
        name = f"params{path}"
        array = new_values.as_array(name, value)
        for part in state.parts_of(number):
            if part.axis is not None and array.shape != leaf.shape:
                raise ValueError(f"{name} has the shape {leaf.shape}, not {array.shape}")
            piece = value if type(value) in trees.NUMBERS else part.of(array)
            for location in state.locations(part):
                by_layer[location.layer].state.append((*location, name, piece))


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
