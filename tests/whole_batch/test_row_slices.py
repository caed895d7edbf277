"""Stacking a batch's microbatches by reshaping it gives what stacking each one's rows does."""

import numpy as np
import pytest

from pipeactor.ir.rows.facts import Axis, RowSpan
from pipeactor.train.caller.row_slices import RowSlices


@pytest.mark.parametrize("part", [slice(0, 4), slice(2, 4)])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((8,), Axis(0)), ((3, 8, 2), Axis(1)), ((24, 2), Axis(0)), ((2, 48), Axis(1, outer=3))],
)
def test_stacked_equals_the_stack_of_the_microbatches(shape, axis, part):
    array = np.arange(np.prod(shape)).reshape(shape)
    slices = RowSlices([(array, axis)], [RowSpan(start, 2, 8) for start in range(0, 8, 2)])[part]
    np.testing.assert_array_equal(slices.stacked()[0], np.stack([own for (own,) in slices]))
