"""What each weight takes on a device, with its gradient and its share of the optimizer's state."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from pipeactor.core import trees
from pipeactor.core.sharding import spec_of
from pipeactor.frontend.layer_summary import LayerSummary
from pipeactor.frontend.layout import ParamLayout, Part
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.ir.sharding import Sharded
from pipeactor.plan.profile import Weight


class WeightSizes:
    """For the leaves of `layout`, on a stage's mesh. With a `config`, in training."""

    def __init__(
        self, layout: ParamLayout, mesh: Mapping[str, int] | None, config: TrainConfig | None
    ) -> None:
        self._layout, self._sharded, self._trains = layout, Sharded(mesh or {}), config is not None
        self._state = _state_per_entry(config.optimizer, layout) if config else {}

    def of(self, part: Part, readers: Iterable[int]) -> Weight:
        leaf = self._layout.leaves[part.leaf]
        entries = math.prod(part.shape(leaf.shape)) / self._sharded.devices(spec_of(leaf.spec))
        summed = max(leaf.dtype.itemsize, 4) * (leaf.trainable and self._trains)
        sizes = leaf.dtype.itemsize, summed, self._state.get(part.leaf, 0.0)
        nbytes, gradient, state = (entries * size for size in sizes)
        stack = None if part.axis is None else part.leaf
        return Weight(nbytes, gradient, state, tuple(sorted(set(readers))), stack)


def of_state(nbytes: float, reader: int, train: bool) -> Weight:
    """A layer's state. A step, or a sequence, holds a second one."""
    return Weight(nbytes, 0, nbytes, (reader,)) if train else Weight(2 * nbytes, 0, 0, (reader,))


def of_layers(
    layout: ParamLayout,
    summaries: Sequence[LayerSummary],
    mesh: Mapping[str, int] | None,
    config: TrainConfig | None,
) -> tuple[Weight, ...]:
    """Those of a list of layers, which are their readers."""
    sizes, parts = (
        WeightSizes(layout, mesh, config),
        sorted({p for own in layout.parts for p in own}),
    )
    states = ((each.state_bytes, i) for i, each in enumerate(summaries) if each.state_bytes)
    return (
        *(sizes.of(part, layout.holders(part)) for part in parts),
        *(of_state(*each, config is not None) for each in states),
    )


def regrouped(weights: Iterable[Weight], counts: Sequence[int]) -> tuple[Weight, ...]:
    """With chunks of that many parts for their readers."""
    chunk_of = [chunk for chunk, count in enumerate(counts) for _ in range(count)]
    return tuple(
        w._replace(readers=tuple(sorted({chunk_of[i] for i in w.readers}))) for w in weights
    )


def _state_per_entry(optimizer: Any, layout: ParamLayout) -> dict[int, float]:
    """By leaf, the bytes of state for each of its entries.

    A state leaf belongs to the parameter whose path ends its own. All others share the rest.
    """
    trained = {i: x for i, x in layout.leaves.items() if x.trainable and x.original == i}
    if optimizer is None or not trained:
        return {}
    params = layout.tree({i: leaf.abstract for i, leaf in trained.items()}, statics=False)
    shapes: list[tuple[Any, int]] = []

    def init(params: Any) -> None:
        pairs = jax.tree.leaves_with_path(optimizer.init(params))
        shapes.extend((path, trees.nbytes(x)) for path, x in pairs if hasattr(x, "dtype"))

    try:
        jax.eval_shape(init, params)
    except Exception:  # the stages will say what is wrong
        return {}
    paths = (path for path, _ in jax.tree.leaves_with_path(params))
    numbers = dict(zip(paths, sorted(trained), strict=True))
    owned: dict[int | None, float] = defaultdict(float)
    for path, nbytes in shapes:
        ends = (path[start:] for start in range(len(path) + 1))
        owned[next((numbers[end] for end in ends if end in numbers), None)] += nbytes
    sizes = {i: max(math.prod(leaf.shape), 1) for i, leaf in trained.items()}
    return {i: owned[i] / size + owned[None] / sum(sizes.values()) for i, size in sizes.items()}
