import math

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeactor.compute import replica_slices
from pipeactor.compute.placement import Placement
from pipeactor.ir.regions import Slicing
from pipeactor.optim import Replicas, SplitOptimizer


@given(st.lists(st.lists(st.integers(0, 50), max_size=3), max_size=6), st.integers(1, 5))
def test_shares_cover_each_leaf_once_and_differ_by_a_row_at_most(shapes, replicas):
    axes = [replica_slices.slicing_axis(shape, (), replicas) for shape in shapes]
    loads, rows = [0] * replicas, [0]
    for shape, axis, own in zip(
        shapes, axes, replica_slices.divide(shapes, axes, replicas), strict=True
    ):
        covered = np.zeros(shape, int)
        for replica, span in own:
            part = span.take(covered) if span else covered
            part += 1
            loads[replica] += part.size
        assert (covered == 1).all()
        rows.append(math.prod(shape) // (1 if axis is None else shape[axis]))
    assert max(loads) <= max(1.01 * sum(loads) / replicas, sum(loads) / replicas + max(rows))


@pytest.mark.parametrize("shapes", [[(1000, 64)], [(5000, 64), *[(64, 256), (256,)] * 3, ()]])
def test_each_of_four_replicas_keeps_about_a_quarter_of_adamw(shapes):
    model = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    placement, count, kept = Placement(jax.devices()[:1]), len(shapes), []
    for rank in range(4):
        layout = [placement.replicated] * count, None, Replicas(4, rank, [()] * count)
        optimizer = SplitOptimizer(optax.adamw(0.1), model, [0] * count, 0, placement, *layout)
        optimizer.drop_state(lambda values: [values])
        kept.append(sum(leaf.size for leaf in optimizer.state.values()) - 1)  # all have the count
    assert sum(kept) == 2 * sum(map(math.prod, shapes))
    assert max(kept) <= 0.26 * sum(kept)


def test_a_stage_with_one_layer_of_a_stacked_leaf_divides_even_that():
    model, placement = (
        {"w": jax.ShapeDtypeStruct((2, 64, 8), np.float32)},
        Placement(jax.devices()[:1]),
    )
    layout = [placement.replicated], {0: Slicing(0, (0, 1, 2))}, Replicas(4, 3, [()] * 2)
    optimizer = SplitOptimizer(optax.lamb(0.1), model, [0, 1], 1, placement, *layout)
    optimizer.drop_state(lambda values: [values])
    assert sorted(leaf.shape for leaf in optimizer.state.values()) == [(), *[(1, 16, 8)] * 2]
