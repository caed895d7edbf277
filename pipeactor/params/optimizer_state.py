"""The caller's side of `optimizer_state` and `set_optimizer_state`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pipeactor.core import new_values, trees
from pipeactor.core.new_values import GivenTree
from pipeactor.ir.regions import AxisRange
from pipeactor.params import set_params
from pipeactor.params.stage import NewValues, require_unchanged
from pipeactor.protocol import messages as m
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.transport.codec.payload import Payload

_GETTER = "optimizer_state"


async def fetch(deployment: Deployment) -> Any:
    """The tree that `optimizer.init` gives, of NumPy arrays."""
    answers = await deployment.driver.ask(lambda id, _: m.FetchOptimizer(id))
    slices: dict[str, dict[Any, np.ndarray]] = defaultdict(dict)
    for _, own in answers.values():
        for path, place, array in own:
            slices[path][place] = array
    layout = answers[0][0]
    wholes = [_joined(slices.pop(path)) for path in layout.slots]
    if all(slot.key_impl is None for slot in layout.slots.values()):
        return layout.load(wholes)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return layout.load(wholes)


def _joined(slices: Mapping[Any, np.ndarray]) -> np.ndarray:
    """One leaf, from its slices by axis and start. A leaf that is whole has the key None."""
    if None in slices:
        return slices[None]
    places = sorted(slices)
    return np.concatenate([slices[place] for place in places], places[0][0])


async def pack(deployment: Deployment, tree: Any) -> list[Payload]:
    """For each rank, a copy of its stage's part of `tree`, which is shaped like `fetch`'s.

    Raises ValueError or TypeError, naming the leaf, if an array does not fit.
    """
    leaves, topology = GivenTree("state", tree, getter=_GETTER), deployment.driver.topology
    firsts = [topology.rank(stage, 0) for stage in range(topology.stages)]
    answers = await deployment.driver.ask(lambda id, _: m.FetchOptimizer(id, True), firsts)
    layout, initial = answers[0][0]
    arrays = {
        path: _fitted(f"state{path}", value, slot, initial.get(path))
        for path, slot in layout.slots.items()
        if (value := leaves.take(path)) is not None
    }
    present = dict(zip(layout.names, layout.leaves, strict=True))
    for path, leaf in leaves.rest().items():
        set_params.refuse_array(f"state{path}", leaf, _GETTER)
        require_unchanged("state", path, leaf, present, _GETTER)
    by_stage = [NewValues([], [], [], []) for _ in firsts]
    for rank, values in zip(firsts, by_stage, strict=True):
        for name, path, span in answers[rank][1]:
            if (whole := arrays.get(path)) is not None:
                part = whole if span is None else AxisRange(*span).take(whole)
                values.optimizer.append((name, part))
    return set_params.by_rank(topology, by_stage)


def _fitted(name: str, value: Any, slot: Any, initial: Any) -> np.ndarray:
    """`value` in the type that the ranks keep. It may also come in `init`'s narrower type."""
    if slot.key_impl is not None:
        keys = new_values.fitted(name, value, jax.eval_shape(slot.load, slot.abstract()))
        return np.asarray(jax.random.key_data(keys))
    if initial and trees.is_numeric(value) and value.dtype == initial.dtype:
        value = new_values.as_array(name, value).astype(slot.dtype)
    return new_values.fitted(name, value, slot.abstract())
