"""Random programs, cut at one shape and run at another that takes other branches."""

import pytest
from hypothesis import strategies as st

import pipeactor as pa
from tests.frontend.composition import Composed, assert_same
from tests.ir.programs import PARAMS, apply, for_some, pair, programs


def agrees(program, other, stages):
    def fn(params, x):
        return apply(program if len(x[0]) == 2 else program[:2] + other, params, x)

    composed = Composed(pa.Model(fn, PARAMS), pair(2), stages, or_fewer=True)
    assert_same(composed, fn, PARAMS, pair(2))
    assert_same(composed, fn, PARAMS, pair(3))


@pytest.mark.full
@pytest.mark.timeout(900)
def test_random_programs_agree_with_plain_jax(request):
    for_some(request, 2, 200, agrees, programs, programs, st.integers(2, 5))
