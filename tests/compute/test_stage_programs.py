"""What the programs of one piece keep and compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pipeactor as pa
from pipeactor import trees
from pipeactor.compute.keys import Keys
from pipeactor.compute.piece import TrainingPiece
from pipeactor.compute.placement import Placement
from pipeactor.compute.programs import Machine
from pipeactor.compute.segments import Call, Update
from pipeactor.compute.weights import Weights

pytestmark = pytest.mark.quick

WIDTH, ROWS = 256, 4


@jax.jit
def block(w, x):
    """Its backward pass wants the weights transposed and cast, which would be a copy of them."""
    for _ in range(3):
        x = jnp.tanh(x @ w.T.astype(jnp.bfloat16).astype(jnp.float32))
    return x


def run_forward(remat=False):
    machine = Machine(Placement(jax.devices()[:1]))
    layer = pa.Layer(block, np.eye(WIDTH, dtype=np.float32), remat=remat)
    weights = Weights({0: layer}, Keys(0), machine.placement)
    sums = {0: jnp.zeros((WIDTH, WIDTH))}
    piece = TrainingPiece([weights.residents[0]], weights, machine, None, sums)
    x = trees.flatten(np.ones((ROWS, WIDTH), np.float32))
    _, microbatch = piece.forward(x, (0,), Call({}, None, True, Update.REPLACE))
    return piece, microbatch, sums


def flops(program):
    return program._compiled.cost_analysis()["flops"]


def test_forward_keeps_no_copy_of_the_weights_and_remat_keeps_only_the_input():
    kept = run_forward()[1].kept
    assert len(kept) > 1 and {array.shape for array in kept} == {(ROWS, WIDTH)}
    assert [array.shape for array in run_forward(remat=True)[1].kept] == [(ROWS, WIDTH)]


def test_the_deferred_pass_holds_the_gradient_of_one_weight_at_a_time():
    machine, weight = Machine(Placement(jax.devices()[:1])), np.eye(WIDTH, dtype=np.float32)
    layers = {i: pa.Layer(lambda w, x: jnp.tanh(x @ w), weight.copy()) for i in range(6)}
    weights = Weights(layers, Keys(0), machine.placement)
    sums = {i: jnp.zeros((WIDTH, WIDTH)) for i in layers}
    piece = TrainingPiece(list(weights.residents.values()), weights, machine, None, sums)
    x = np.ones((64, WIDTH), np.float32)
    _, microbatch = piece.forward(trees.flatten(x), (0,), Call({}, None, True, Update.REPLACE))
    piece.backward(microbatch, {0: x}, split=True)
    deferred = microbatch.deferred.deferred
    piece.weight_gradient(microbatch)
    assert all(total.any() for total in sums.values())
    assert deferred._compiled.memory_analysis().temp_size_in_bytes < 3 * weight.nbytes


def test_the_split_backward_pass_computes_nothing_twice_and_donates_the_sums():
    gradient = {0: np.ones((ROWS, WIDTH), np.float32)}
    piece, whole, whole_sums = run_forward()
    expected = piece.backward(whole, gradient, split=False)
    piece, split, sums = run_forward()
    before = sums[0]
    np.testing.assert_allclose(piece.backward(split, gradient, split=True)[0], expected[0])
    assert sums[0] is before and not before.any()
    backward = split.deferred
    piece.weight_gradient(split)
    assert before.is_deleted()
    np.testing.assert_allclose(sums[0], whole_sums[0], rtol=1e-2)
    products = 3 * 2 * ROWS * WIDTH * WIDTH
    (unsplit,) = whole.variant.backwards.values()
    assert products <= flops(backward.program) < 1.2 * products
    assert flops(backward.program) + flops(backward.deferred) < 1.05 * flops(unsplit.program)
