"""Leaves that are not ordinary weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.oracle import squared_error
from tests.support import assert_close

SCALES = "_overwrite_with_gradient"


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"microbatches": 4}, squared_error),
        (
            {"microbatches": 2, "replicas": 2, "schedule": "zb-h1"},
            lambda y, t: (jnp.sum((y - t) ** 2), y.size),
        ),
    ],
)
async def test_the_scales_of_fp8_layers_are_combined_by_their_maximum(options, loss):
    from flax import linen as nn

    dense = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    x, targets = np.float32([[1, 0.5], [-9, 2], [0.25, 1], [0.5, 0.3]]), np.ones((4, 2), "f4")
    variables = dense.init(jax.random.key(0), x)
    expected = jax.grad(lambda v: squared_error(dense.apply(v, x), targets))(variables)
    overwrite = optax.stateless(lambda grads, params: jax.tree.map(jnp.subtract, grads, params))
    labels = [{"params": "train", SCALES: "overwrite"}]
    optimizer = optax.partition({"train": optax.sgd(0.1), "overwrite": overwrite}, labels)
    layers = [pa.Layer(dense.apply, variables)]
    async with pa.Trainer(layers, loss, optimizer, launcher=pa.InProcess(), **options) as trainer:
        _, (grads,) = await trainer.value_and_grad(x, targets)
        await trainer.step(x, targets)
        (params,) = await trainer.params()
    (ours,), (theirs,) = grads[SCALES].values(), expected[SCALES].values()
    assert (ours["input_amax_history"].max(), ours["input_scale"]) == (9, 1)
    assert_close(ours, theirs)
    assert_close(params[SCALES], grads[SCALES])


@pytest.mark.parametrize("option", ["state", "init"])
async def test_a_ref_that_a_function_makes_is_refused_by_name(option):
    layer = pa.Layer(lambda p, x: x, **{option: lambda *_: {"n": jax.new_ref(1.0)}})
    with pytest.raises(pa.StageError, match=r"\['n'\] is a jax\.new_ref"):
        await pa.Pipeline([layer], launcher=pa.InProcess()).start()
