"""What a split optimizer promises beyond its numbers: norms, memory, compilation, refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

from pipeactor.compute.placement import Placement
from pipeactor.optim import SplitOptimizer
from tests.optim.harness import Stages, random_accumulators, small_model

TWO = [0, 0, 1, 1]
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


def build(optimizer, model, owners):
    placement = Placement(jax.devices()[:1])
    return SplitOptimizer(
        optimizer, model, owners, 0, placement, [placement.replicated] * owners.count(0)
    )


@pytest.fixture(scope="module")
def mixed_stages():
    model = [np.zeros(2, np.float32), np.zeros(2, np.float16), np.zeros(2, np.complex64)]
    return Stages(optax.sgd(0.1), model, [0, 1, 1], count=3)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("entries", "divisor", "norm"),
    [
        ((2, 4, 4j), 2.0, 3 * 2**0.5),
        ((0, 60000, 0), 1.0, 60000 * 2**0.5),  # its square overflows float16
        ((3e38, 0, 0), 1.0, 3e38 * 2**0.5),
        ((0, 0, 3e30 + 4e30j), 1.0, 5e30 * 2**0.5),
        ((0, 70000, 0), 1.0, np.inf),  # the sum is finite, the float16 gradient is not
        ((3e38, 0, 0), 0.5, np.inf),
        ((-np.inf, 0, 0), 1.0, np.inf),
        ((np.inf, np.nan, 0), 1.0, np.nan),
        ((0, 0, 0), 0.0, np.nan),
    ],
)
def test_norm_and_finiteness(mixed_stages, entries, divisor, norm):
    dtypes = np.float32, np.float32, np.complex64
    accumulators = [np.full(2, entry, dtype) for entry, dtype in zip(entries, dtypes, strict=True)]
    for pending in mixed_stages.prepare(accumulators, divisor):
        assert pending.grad_norm == pytest.approx(norm, rel=1e-6, nan_ok=True)
        assert pending.finite == np.isfinite(norm)


@pytest.mark.quick
def test_apply_works_in_place_and_nothing_compiles():
    # The state starts as the parameters themselves, twice over.
    def update(updates, state, params):
        return updates, (params, state[0])

    history = optax.GradientTransformation(lambda params: (params, params), update)
    optimizer = optax.chain(
        history, optax.inject_hyperparams(optax.sgd)(lambda n: 1 / (n + 1), 0.9)
    )
    model = small_model()
    stages = Stages(optimizer, model, TWO)
    stages.params = jax.tree.map(jnp.copy, stages.params)  # memory of JAX's own, not NumPy's
    stages.each(lambda stage, opt, exchange: opt.init(stages.params[stage], exchange))
    all_accumulators = [
        jax.tree.map(jnp.copy, stages.place(accumulators))
        for accumulators in random_accumulators(model, 2)
    ]

    def step(stage, opt, exchange):
        for accumulators in all_accumulators:
            old = [*stages.params[stage], *opt.state.values(), *accumulators[stage]]
            addresses = [array.unsafe_buffer_pointer() for array in old]
            assert len(set(addresses)) == len(old)
            pending = opt.prepare(stages.params[stage], accumulators[stage], 1.0, exchange)
            assert not any(array.is_deleted() for array in old)
            stages.params[stage], zeros = opt.apply(pending)
            assert all(array.is_deleted() for array in old)
            new = [*stages.params[stage], *opt.state.values(), *zeros]
            assert {array.unsafe_buffer_pointer() for array in new} == set(addresses)
            assert not any(np.asarray(array).any() for array in zeros)

    events = []

    def listen(event, duration, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        stages.each(step)
        assert events == []
        jax.jit(lambda x: x)(1)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_failed_exchange_changes_nothing():
    model = small_model()
    (accumulators,) = random_accumulators(model, 1)
    stages = Stages(optax.sgd(1.0, 0.9), model, [0] * 4)

    def broken(values):
        raise ConnectionError("lost")

    with pytest.raises(ConnectionError, match="lost"):
        stages.optimizers[0].prepare(stages.params[0], stages.place(accumulators)[0], 1.0, broken)
    stages.step(accumulators)
    np.testing.assert_allclose(stages.leaves()[3], model[3] - accumulators[3] / 3, atol=1e-6)


def test_many_leaves_travel_as_one_vector():
    model = [np.ones(2, np.float32)] * 24
    optimizer = optax.apply_if_finite(optax.clip_by_global_norm(1.0), 1)
    stages = Stages(optimizer, model, [0] * 12 + [1] * 12)
    stages.prepare(model)
    assert [[len(sent) for sent in gathered] for gathered in stages.exchanges] == [[2, 2]]


def test_temporaries_are_a_small_share_of_a_large_stage(monkeypatch):
    programs, real_compile = [], Placement.begin_compiling

    def record(*args, **options):
        programs.append(real_compile(*args, **options))
        return programs[-1]

    monkeypatch.setattr(Placement, "begin_compiling", record)
    leaf_bytes = 2**24
    build(CLIPPED, [jax.ShapeDtypeStruct((2048, 2048), np.float32)] * 6, [0] * 6).compile()
    for program in programs:
        memory = program.result().memory_analysis()
        fresh = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        assert fresh < 2.1 * leaf_bytes
    assert len(programs) > 6


def stateful(first, advance):
    return optax.GradientTransformation(lambda _: first, lambda u, state, _: (u, advance(state)))


def borrow(params):
    """A state that mirrors the model, but whose last leaf is made of another stage's tensor."""
    return [*params[:3], params[0]["w"] * 2]


def flip_type(state):
    return state.astype(np.int16 if state.dtype == np.int8 else np.int8)


def impure(state):
    return io_callback(lambda: np.float32(1), state)


REFUSED = {
    "flatten": (optax.flatten(optax.sgd(0.1)), r"params\[0\]\['b'\] \(stage 0\) and params\[3\]"),
    "borrow": (optax.identity()._replace(init=borrow), "a result needs whole tensors"),
    "lbfgs": (optax.lbfgs(), "value_fn=.*each extra argument is a scalar"),
    "own KeyError": (stateful(0.5, lambda _: {}["typo"]), r"state, params\) .*KeyError: 'typo'"),
    "not an optimizer": (optax.adam, "has no attribute 'init'"),
    "structure": (stateful(None, lambda _: jnp.ones(())), "tree structure"),
    "shape": (stateful(np.float32(1), lambda _: jnp.ones(2)), r"shape of state: \(\) to \(2,\)"),
    "lossy type": (stateful(0.5, lambda _: jnp.ones((), int)), "float32 to int32"),
    "string": (stateful("a", lambda state: state + "a"), "not an array or a number"),
    "restless": (stateful(np.int8(0), flip_type), "every update"),
    "reshape": (optax.stateless_with_tree_map(lambda u, _: u[None]), "reshapes params"),
    "impure": (stateful(np.float32(1), impure), "side effect"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_their_cause(name):
    optimizer, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        build(optimizer, small_model(), TWO)


def test_stages_that_trace_differently_are_refused():
    clip = optax.clip_by_global_norm(1.0)
    optimizers = [optax.chain(clip, optax.scale(2)), optax.chain(optax.scale(2), clip)]
    with pytest.raises(ValueError, match="traces differently"):
        Stages(optimizers, small_model(), TWO)


def with_extra(update):
    return optax.GradientTransformationExtraArgs(lambda _: 0.0, update)


def test_stages_that_trace_differently_only_with_a_scalar_are_refused():
    def negating(times):
        def update(grads, state, params, **extra):
            for _ in range(times if "twist" in extra else 0):
                grads = jax.tree.map(jnp.negative, grads)
            return grads, state

        return with_extra(update)

    stages = Stages([negating(2), negating(4)], model := small_model(), TWO)
    totals = stages.place(model)
    with pytest.raises(ValueError, match="traces differently"):
        stages.each(
            lambda s, opt, exchange: opt.prepare(
                stages.params[s], totals[s], 1.0, exchange, 0.0, {"twist": True}
            )
        )


def test_a_required_scalar_need_not_be_a_float_and_an_optional_one_cannot_grow_the_state():
    def update(grads, state, params, *, index, **extra):
        rate = jnp.array([0.1, 0.2])[index]
        return jax.tree.map(lambda g: rate * g, grads), extra.get("remember", state)

    optimizer = build(with_extra(update), small_model(), TWO)
    assert optimizer.programs_for({"index": 1}).unread == {"value"}
    with pytest.raises(ValueError, match="changes state, so init must make that an array"):
        optimizer.programs_for({"index": 1, "remember": 0.5})
