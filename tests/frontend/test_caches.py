"""A KV cache is cut by layers however it is updated, also if the example has never used it."""

import asyncio
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import pipeactor as pa
from tests.frontend import decoders
from tests.frontend.composition import Composed, assert_close, assert_same, run
from tests.frontend.decoders import FORMS, B, L, V, decode, empty_state

IDS = np.random.default_rng(1).integers(V, size=(B, 5), dtype=np.int32)
CALLS = [IDS[:, :3], IDS[:, 3:4], IDS[:, 4:]]
HERE = pa.InProcess()


def in_one_process(fn, params, state, calls=CALLS):
    results = []
    for x in calls:
        y, state = jax.jit(fn)(params, x, state=state)
        results.append(y)
    return results, state


def in_chunks(composed, params, calls=CALLS):
    def call(states, params, x):
        composed.states = [
            own | {"arrays": arrays} for own, arrays in zip(before, states, strict=True)
        ]
        y, composed.states = composed(params, x, train=False)
        return y, [own["arrays"] for own in composed.states]

    results = []
    for x in calls:
        before = composed.states
        y, arrays = run(call, [own["arrays"] for own in before], params, x)
        composed.states = [
            own | {"arrays": a} for own, a in zip(composed.states, arrays, strict=True)
        ]
        results.append(y)
    return results


def assert_each_chunk_has_its_own_layers(composed):
    """The rows of the cache are those of the weights, but for a block that is cut in two."""
    shares = [
        sum(a.size for a in own["arrays"] if a.ndim == 5) * L // empty_state("")["cache"].size
        for own in composed.states
    ]
    assert sum(shares) == L and max(shares) <= L // len(shares) + 1, shares
    assert composed.tied() == ["['table']"]
    for edge, shapes in composed.shapes_sent().items():
        assert all(len(shape) <= 3 and shape[:1] in [(), (B,)] for shape in shapes), (edge, shapes)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sample("scattered", "carry, counter")
def test_a_stacked_cache_is_cut_by_layers(form):
    fn, params, state = functools.partial(decode, form), decoders.make_params(), empty_state(form)
    composed = Composed(pa.Model(fn, params, state=state), CALLS[0], 3, train=False)
    found = in_chunks(composed, params), composed.whole_state(composed.states)
    assert_close(found, in_one_process(fn, params, state))
    assert_each_chunk_has_its_own_layers(composed)


def cache_only_for_sampling(form, loop=decoders.scan_with_indices):
    def fn(params, x, *, state):
        if isinstance(x, dict):
            return decoders.without_a_cache(params, x["text"], loop), state
        return decode(form, params, x, state=state)

    return fn


@pytest.mark.parametrize("loop", [decoders.scan_with_indices, decoders.python_loop], ids=["s", "p"])
@pytest.mark.parametrize("form", [form for form in FORMS if "reversed" not in form])
@pytest.mark.sample("updated-s")
def test_a_cache_that_the_example_does_not_use_moves_to_its_layers(form, loop):
    fn, params, state = (
        cache_only_for_sampling(form, loop),
        decoders.make_params(),
        empty_state(form),
    )
    state["cache"] += 1  # what is sent on must be the state, and not just zeros
    state["position"] += 1
    composed = Composed(pa.Model(fn, params, state=state), {"text": IDS}, 3)
    assert_close(in_chunks(composed, params), in_one_process(fn, params, state)[0])
    assert_each_chunk_has_its_own_layers(composed)


def test_a_fori_loop_over_stacked_weights_is_cut_and_differentiated():
    fn, params = (
        functools.partial(decoders.without_a_cache, loop=decoders.fori_loop),
        decoders.make_params(),
    )
    composed = Composed(pa.Model(fn, params), IDS, 3)
    assert composed.tied() == ["['table']"]
    assert_same(composed, fn, params, IDS)


OTHER_ROWS = {
    "the row before": lambda cache, i, x: (cache[i - 1], cache.at[i].set(x)),
    "all rows": lambda cache, i, x: (cache.sum(0), cache.at[i].set(x)),
    "past the end": lambda cache, i, x: (cache[i + 1], cache.at[i + 1].set(x)),
    "from the end": lambda cache, i, x: (cache[-1 - i], cache.at[-1 - i].add(x)),
    "by the data": lambda cache, i, x: (cache[i + x.argmax() % 2], cache.at[i].set(x)),
    "two rows": lambda cache, i, x: (cache[i], cache.at[jnp.array([i, 0])].add(x)),
    "an old version": lambda cache, i, x: (cache.at[i].mul(x)[i] + cache[i], cache.at[i].add(x)),
    "wrapped": lambda cache, i, x: (cache[i], cache.at[jnp.uint8(i) * 128 + i].set(x)),
}


@pytest.mark.parametrize("loop", [decoders.scan_with_indices, decoders.python_loop], ids=["s", "p"])
@pytest.mark.parametrize("name", OTHER_ROWS)
@pytest.mark.sample("the row before-s")
def test_a_layer_that_touches_other_rows_gives_the_same_numbers(name, loop):
    def fn(params, ids, *, state):
        def step(carry, i, w):
            seen, cache = OTHER_ROWS[name](carry[1], i, x := jnp.tanh(carry[0] @ w["out"]))
            return x + seen, cache

        x = jnp.tanh(params["table"][ids].sum(1) @ params["blocks"]["qkv"][0, :, :4])
        x, state = loop(step, (x, state), params["blocks"])
        return x @ params["table"].T, state

    params, state = (
        decoders.make_params(),
        np.cos(np.arange(L * B * 4, dtype="f4")).reshape(L, B, 4),
    )
    composed = Composed(pa.Model(fn, params, state=state), CALLS[0], 4, train=False, or_fewer=True)
    found = in_chunks(composed, params, CALLS[:2]), composed.whole_state(composed.states)
    assert_close(found, in_one_process(fn, params, state, CALLS[:2]))


def loss(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def cache_unless_training(params, ids, *, state, train):
    if train:
        return decoders.without_a_cache(params, ids), state
    return decode("carry", params, ids, state=state)


def cache_in_the_carry_of_training(params, ids, *, state, train, loop=decoders.scan_with_indices):
    if not train:
        return decode("carry", params, ids, state=state)
    form = decoders.threaded(loop, lambda cache, i, start, *kv: (*kv, cache))
    x, cache = form(params["blocks"], params["table"][ids], 0, state["cache"])
    return x @ params["table"].T, state | {"cache": cache}


@pytest.mark.parametrize("loop", [decoders.scan_with_a_counter, decoders.fori_loop])
@pytest.mark.full
def test_a_cache_that_training_only_carries_along_is_not_sent(loop):
    fn = functools.partial(cache_in_the_carry_of_training, loop=loop)
    params, state = decoders.make_params(), empty_state("carry")
    composed = Composed(pa.Model(fn, params, state=state), IDS, 3)
    assert_same(lambda *args: composed(*args)[0], decoders.without_a_cache, params, IDS)
    assert all(len(shape) < 5 for shapes in composed.shapes_sent().values() for shape in shapes)
    expected, _ = in_one_process(functools.partial(fn, train=False), params, state)
    assert_close(in_chunks(composed, params), expected)
    assert_each_chunk_has_its_own_layers(composed)


async def sample(pipe, calls=CALLS):
    async with pipe.sequence() as sequence:
        return [await sequence(x) for x in calls]


GRIDS = {
    "plain": {},
    "by train": {},
    "carried in training": {},
    "chunks": {"schedule": "zb-v"},
    "mesh": {"devices": 2},
    "processes": {"launcher": pa.Local(), "replicas": 2},
}


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.full
async def test_a_trainer_samples_between_its_steps(grid, tmp_path):
    fn, text = cache_only_for_sampling("carry"), {"text": IDS}
    if grid == "by train":
        fn, text = cache_unless_training, IDS
    if grid == "carried in training":
        fn, text = cache_in_the_carry_of_training, IDS
    params, state = decoders.make_params(), empty_state("carry")
    gradient = jax.jit(jax.grad(lambda params: loss(decoders.without_a_cache(params, IDS), IDS)))
    options = {"stages": 2, "schedule": "1f1b", "launcher": HERE, **GRIDS[grid]}
    model = pa.Model(fn, params, state=state)
    async with pa.Trainer(model, loss, optax.sgd(0.1), example=text, **options) as trainer:
        for _ in range(2):
            await trainer.step(text, IDS)
            params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient(params))
            expected, _ = in_one_process(functools.partial(decode, "carry"), params, state)
            assert_close(await sample(trainer), expected, 1e-4)
        if grid != "plain":
            assert_close(
                await asyncio.gather(*(sample(trainer) for _ in range(8))), [expected] * 8, 1e-4
            )
            assert_close(await trainer(CALLS[0]), expected[0], 1e-4)
            assert_close(await trainer.evaluate(CALLS[0], CALLS[0]), loss(expected[0], CALLS[0]))
            await trainer.save(tmp_path)
            await trainer.restore(tmp_path)
            assert_close(await sample(trainer), expected, 1e-4)


@pytest.mark.full
async def test_a_step_cannot_move_the_state_since_checkpoints_have_its_place():
    model = pa.Model(
        cache_only_for_sampling("carry"), decoders.make_params(), state=empty_state("")
    )
    options = {"stages": 2, "example": {"text": IDS}, "launcher": HERE, "microbatches": 1}
    async with pa.Trainer(model, loss, optax.sgd(0.1), **options) as trainer:
        with pytest.raises(pa.StageError, match="give an example that uses the state"):
            await trainer.step(IDS, IDS)


@pytest.mark.parametrize("form", ["updated", "carry"])
@pytest.mark.parametrize("options", [{}, {"devices": 2}], ids=["one device", "mesh"])
@pytest.mark.full
async def test_many_sequences_through_a_pipeline(form, options):
    fn, params, state = functools.partial(decode, form), decoders.make_params(), empty_state(form)
    texts = [[(x + shift) % V for x in CALLS] for shift in range(8)]
    model = pa.Model(fn, params, state=state)
    async with pa.Pipeline(model, stages=3, example=CALLS[1], launcher=HERE, **options) as pipe:
        for _ in range(3):
            found = await asyncio.gather(*(sample(pipe, calls) for calls in texts))
            assert_close(found, [in_one_process(fn, params, state, calls)[0] for calls in texts])


def test_a_carried_cache_is_updated_in_place():
    """Only the new position is written, as in the user's loop, and the cache is not copied."""
    model = pa.Model(
        functools.partial(decode, "carry"), decoders.make_params(), state=empty_state("")
    )
    assignment = Composed(model, CALLS[1], 3, train=False).prepared.example
    avals = assignment.program.graph.avals
    for ops in assignment.nodes:
        loop, *rest = [op for op in ops if any(avals[value].ndim == 5 for value in op.outs)]
        assert all((op.eqn.primitive, op.ins) == (lax.concatenate_p, loop.outs[1:]) for op in rest)
        body = getattr(loop.eqn.params["jaxpr"], "jaxpr", loop.eqn.params["jaxpr"])
        (update,) = [eqn for eqn in body.eqns if eqn.primitive is lax.dynamic_update_slice_p]
        assert update.invars[1].aval.shape == (1, 2, B, 1, 4)
