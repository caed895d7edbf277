"""What the programs of one chunk keep and compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pipeactor as pa
from pipeactor.compute.keys import Keys
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import CompileContext, DryRun
from pipeactor.compute.segments import Call, Update
from pipeactor.compute.weights import Weights
from pipeactor.core import trees
from pipeactor.plan.strategy import ChunkSettings
from pipeactor.train.programs.chunk import TrainingChunk
from tests.frontend.composition import cut_model

pytestmark = pytest.mark.quick

WIDTH, ROWS = 256, 4


@jax.jit
def block(w, x):
    """Its backward pass wants the weights transposed and cast, which would be a copy of them."""
    for _ in range(3):
        x = jnp.tanh(x @ w.T.astype(jnp.bfloat16).astype(jnp.float32))
    return x


def run_forward(remat=False, whole=False):
    context = CompileContext(Placement(jax.devices()[:1]))
    layer = (pa.Model if whole else pa.Layer)(block, np.eye(WIDTH, dtype=np.float32), remat=remat)
    if whole:
        (layer,) = cut_model(layer, np.ones((ROWS, WIDTH), np.float32), 1, train=True).layers
    weights = Weights({0: layer}, Keys(0), context.placement)
    accumulators = {0: jnp.zeros((WIDTH, WIDTH))}
    chunk = TrainingChunk([weights.layers[0]], weights, context, None, accumulators)
    x = trees.flatten(np.ones((ROWS, WIDTH), np.float32))
    _, microbatch = chunk.forward(x, (0,), Call({}, None, True, Update.REPLACE))
    return chunk, microbatch, accumulators


def flops(program):
    return program._compiled.cost_analysis()["flops"]


@pytest.mark.parametrize("whole", [False, True], ids=["layer", "model"])
def test_forward_keeps_no_copy_of_the_weights_and_remat_keeps_only_the_input(whole):
    kept = run_forward(whole=whole)[1].kept
    assert len(kept) > 1 and {array.shape for array in kept} == {(ROWS, WIDTH)}
    assert [array.shape for array in run_forward(True, whole)[1].kept] == [(ROWS, WIDTH)]


def test_the_deferred_pass_holds_the_gradient_of_one_weight_at_a_time():
    context, weight = CompileContext(Placement(jax.devices()[:1])), np.eye(WIDTH, dtype=np.float32)
    layers = {i: pa.Layer(lambda w, x: jnp.tanh(x @ w), weight.copy()) for i in range(6)}
    weights = Weights(layers, Keys(0), context.placement)
    accumulators = {i: jnp.zeros((WIDTH, WIDTH)) for i in layers}
    chunk = TrainingChunk(list(weights.layers.values()), weights, context, None, accumulators)
    x = np.ones((64, WIDTH), np.float32)
    _, microbatch = chunk.forward(trees.flatten(x), (0,), Call({}, None, True, Update.REPLACE))
    chunk.backward(microbatch, {0: x}, split=True)
    deferred = microbatch.deferred.deferred
    chunk.weight_gradient(microbatch)
    assert all(total.any() for total in accumulators.values())
    assert deferred._compiled.memory_analysis().temp_size_in_bytes < 3 * weight.nbytes


def test_the_split_backward_pass_computes_nothing_twice_and_donates_the_accumulators():
    gradient = {0: np.ones((ROWS, WIDTH), np.float32)}
    chunk, whole, whole_accumulators = run_forward()
    expected = chunk.backward(whole, gradient, split=False)
    chunk, split, accumulators = run_forward()
    before = accumulators[0]
    np.testing.assert_allclose(chunk.backward(split, gradient, split=True)[0], expected[0])
    assert accumulators[0] is before and not before.any()
    backward = split.deferred
    chunk.weight_gradient(split)
    assert before.is_deleted()
    np.testing.assert_allclose(accumulators[0], whole_accumulators[0], rtol=1e-2)
    products = 3 * 2 * ROWS * WIDTH * WIDTH
    (unsplit,) = whole.variant.backwards.values()
    assert products <= flops(backward.program) < 1.2 * products
    assert flops(backward.program) + flops(backward.deferred) < 1.05 * flops(unsplit.program)


@pytest.mark.parametrize("casts", [1, 0])
def test_a_weight_is_cast_once_per_step_if_there_is_room(casts):
    context = CompileContext(Placement(jax.devices()[:1]))
    layer = pa.Layer(lambda w, x: x @ w.astype(x.dtype), np.eye(WIDTH, dtype=np.float32))
    weights = Weights({0: layer}, Keys(0), context.placement)
    chunk = TrainingChunk([weights.layers[0]], weights, context, None, {0: jnp.zeros((WIDTH,) * 2)})
    chunk.settings = ChunkSettings(hoists=bool(casts))
    call = Call({}, None, True, Update.REPLACE, DryRun())
    x = np.ones((ROWS, WIDTH), jnp.bfloat16)
    for _ in range(3):
        chunk.backward(chunk.forward(trees.flatten(x), (0,), call)[1], {0: x}, split=False)
    made = [result for launch in call.dry_run.launches for result in launch.results]
    assert sum(a.shape == (WIDTH, WIDTH) and a.dtype == jnp.bfloat16 for a in made) == casts
    assert len(call.dry_run.launches) == 6 + casts


def test_a_weight_gradient_sums_over_one_merged_axis():
    context = CompileContext(Placement(jax.devices()[:1]))
    weights = Weights(
        {0: pa.Layer(lambda w, x: x @ w, np.ones((3, 5), "f"))}, Keys(0), context.placement
    )
    accumulators = {0: jnp.zeros((3, 5))}
    chunk = TrainingChunk([weights.layers[0]], weights, context, None, accumulators)
    x, gradient = (np.arange(8 * n, dtype="f").reshape(2, 4, n) for n in (3, 5))
    _, microbatch = chunk.forward(trees.flatten(x), (), Call({}, None, True, Update.REPLACE))
    chunk.backward(microbatch, {0: gradient}, split=False)
    np.testing.assert_array_equal(accumulators[0], np.einsum("abi,abo->io", x, gradient))
    (backward,) = microbatch.variant.backwards.values()
    lowered = jax.make_jaxpr(backward.program.fn)(weights.arrays[0], x, gradient, accumulators[0])
    (product,) = (eqn for eqn in lowered.eqns if eqn.primitive.name == "dot_general")
    assert [var.aval.ndim for var in product.invars] == [2, 2]
