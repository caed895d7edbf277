"""A split optimizer equals plain Optax in one process."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from pipeactor.optim import parts
from tests.optim.harness import (
    Stages,
    assert_close,
    assert_equals_one_process,
    one_process,
    random_accumulators,
    random_like,
    small_model,
)

TWO, WOVEN, GAPPED = [0, 0, 1, 1], [0, 1, 1, 0], [2, 0, 2, 2]
CLIP = optax.clip_by_global_norm(0.5)
SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
ADAM = optax.adam(0.1)


def matrices(params):
    return jax.tree.map(lambda p: p.ndim == 2, params)


LABELS = [{"b": "still", "w": "adam"}, None, "sgd", "adam"]
GROUPS = {"still": optax.set_to_zero(), "adam": optax.chain(CLIP, ADAM), "sgd": optax.sgd(0.1, 0.9)}

# The optimizer, and how many exchanges a step takes.
CASES = {
    "momentum": (optax.sgd(SCHEDULE, 0.9, nesterov=True), 1),
    "clip twice": (optax.chain(CLIP, optax.scale_by_adam(), CLIP, optax.sgd(0.1)), 2),
    "mask tree": (optax.masked(optax.chain(CLIP, ADAM), [True, None, False, True]), 1),
    "partition": (optax.partition(GROUPS, LABELS), 1),
    "inject": (optax.inject_hyperparams(optax.adamw)(SCHEDULE), 1),
    "adafactor": (optax.adafactor(0.1, min_dim_size_to_factor=2), 1),
    "lamb": (optax.chain(CLIP, optax.lamb(0.1)), 1),
    "muon": (optax.contrib.muon(0.1), 1),
    "prodigy": (optax.contrib.prodigy(estim_lr0=0.1), 1),
    "multi steps": (optax.MultiSteps(optax.chain(CLIP, ADAM), 2), 1),
    "noise": (optax.add_noise(0.1, 0.5, key=0), 1),
    "schedule free": (optax.contrib.schedule_free_sgd(0.1), 1),
    "ema": (optax.chain(optax.ema(0.9), optax.sgd(0.1)), 1),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sample("clip twice", "adafactor")
def test_equals_one_process(name):
    optimizer, rounds = CASES[name]
    stages = assert_equals_one_process(optimizer, small_model(), [WOVEN])
    assert len(stages.exchanges) == rounds


@pytest.mark.quick
@pytest.mark.full
def test_clipped_adamw_on_every_kind_of_cut():
    optimizer = optax.chain(CLIP, optax.adamw(SCHEDULE, weight_decay=0.1, mask=matrices))
    stages = assert_equals_one_process(optimizer, small_model(), [[0] * 4, TWO, GAPPED])
    assert stages.optimizers[0].state_owners == {
        "[1][0].count": None,
        "[1][0].mu[0]['w']": 1,
        "[1][0].nu[0]['w']": 1,
        "[1][2].count": None,
    }
    assert list(stages.optimizers[1].state) == ["[1][0].count", "[1][2].count"]


def test_a_model_without_parameters_still_counts_steps():
    stages = assert_equals_one_process(optax.chain(CLIP, ADAM), [None, {}], [[]], count=2)
    assert [(p.grad_norm, p.finite) for p in stages.prepare([], 0.0)] == [(0.0, True)] * 2


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(optax.chain(CLIP, ADAM), 3),
        optax.chain(optax.zero_nans(), optax.sgd(0.1)),
    ],
    ids=["apply_if_finite", "zero_nans"],
)
def test_a_nan_on_one_stage_does_not_leak(optimizer):
    model = small_model()
    accumulators = random_accumulators(model, 3)
    accumulators[1][3][0, 0] = np.nan
    stages = assert_equals_one_process(optimizer, model, [TWO], accumulators=accumulators)
    assert all(np.isfinite(leaf).all() for leaf in stages.leaves())


def test_array_hyperparameters_are_replicated():
    def scale_columns(factors):
        return optax.stateless_with_tree_map(lambda update, _: update * factors)

    optimizer = optax.inject_hyperparams(scale_columns)(np.linspace(-1, 1, 4, dtype=np.float32))
    model = random_like([np.zeros((3, 4), np.float32), np.zeros(4, np.float32)], 0)
    stages = assert_equals_one_process(optimizer, model, [[0, 1]])
    assert stages.optimizers[1].state_owners[".hyperparams['factors']"] is None


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.inject_hyperparams(optax.sgd, hyperparam_dtype=jnp.float32)(0.1, 0.9),
        optax.chain(CLIP, optax.adam(0.1, mu_dtype=jnp.float32)),
    ],
    ids=["moment widens", "adam"],
)
@pytest.mark.sample("moment widens")
def test_bfloat16(optimizer):
    assert_equals_one_process(optimizer, small_model(jnp.bfloat16), [TWO], tolerance=2e-2)


def test_x64_with_mixed_complex_and_empty_leaves():
    kinds = [((3,), np.float64), ((0, 2), np.float32), ((2,), np.complex128), ((), np.float64)]
    with jax.enable_x64(True):
        model = random_like([np.zeros(*kind) for kind in kinds], 0)
        optimizer = optax.chain(CLIP, optax.sgd(0.1, 0.9))
        stages = assert_equals_one_process(optimizer, model, [WOVEN], tolerance=1e-12)
        (accumulators,) = random_accumulators(model, 1)
        norm = np.linalg.norm(np.concatenate([leaf.ravel() for leaf in accumulators])) / 3
        assert stages.prepare(accumulators)[0].grad_norm == pytest.approx(norm, rel=1e-12)


def test_equinox_and_nnx_layers():
    from flax import nnx

    module = eqx.filter(eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.is_array)
    model = [module, nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))]
    stages = assert_equals_one_process(optax.sgd(0.1, 0.9), model, [WOVEN])
    assert list(stages.optimizers[1].state_owners.values()) == [1, 2]


def test_init_from_values_on_all_stages_and_state_that_is_a_flat_list():
    def init(params):
        norm = optax.tree.norm(params)
        return norm, [leaf / norm for leaf in jax.tree.leaves(params) if leaf.ndim]

    def update(updates, state, params):
        norm, units = state
        pull = sum(jnp.sum(unit) for unit in units)
        return optax.tree.scale(pull / norm, updates), (norm * 2, [unit / 2 for unit in units])

    optimizer = optax.GradientTransformation(init, update)
    stages = assert_equals_one_process(optimizer, small_model(), [TWO])
    assert stages.optimizers[1].state_owners == {"[0]": None, "[1][2]": 3}


def test_python_values_in_the_state():
    def update(updates, state, params):
        rate = state["rate"] * len(state["name"]) / (1 + state["count"])
        for _ in range(state["repeats"]):
            updates = optax.tree.scale(rate, updates)
        return updates, state | {"count": state["count"] + 1, "rate": state["rate"] * 0.5}

    first = {"count": 0, "rate": 1, "name": "abc", "repeats": 2}
    optimizer = optax.GradientTransformation(lambda _: first, update)
    model = small_model()
    stages, state = Stages(optimizer, model, TWO), first
    for accumulators in random_accumulators(model, 3):
        stages.step(accumulators)
        updates, state = update(optax.tree.scale(1 / 3, accumulators), state, model)
        model = optax.apply_updates(model, updates)
    for actual, expected in zip(stages.leaves(), jax.tree.leaves(model), strict=True):
        assert_close(actual, expected, 1e-5)
    assert stages.state() == {"['count']": 3, "['rate']": 0.125}


def test_a_side_effect_happens_once_and_only_in_the_branch_taken():
    seen = []

    def update(updates, count, params):
        def report():
            jax.debug.callback(lambda n: seen.append(int(n)), count)
            end = jax.lax.while_loop(lambda n: n > 1, lambda n: n - 2, count)
            return optax.tree.scale(end * 2.0, updates)

        return jax.lax.cond(count % 2 == 1, report, lambda: updates), count + 1

    optimizer = optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)
    assert_equals_one_process(optimizer, small_model(), [TWO])
    jax.effects_barrier()
    assert seen == [1, 3] * 2  # one process, then all the stages together


@pytest.mark.quick
@pytest.mark.parametrize("name", ["adafactor", "multi steps", "muon"])
@pytest.mark.sample("adafactor")
def test_on_meshes_state_is_sharded_like_its_parameter(name):
    model, specs = small_model(), [None, P("model"), None, P(None, "model")]
    stages = assert_equals_one_process(CASES[name][0], model, [TWO], devices=2, specs=specs)
    leaves = stages.leaves()
    assert [leaf.sharding.spec for leaf in leaves] == [spec or P() for spec in specs]
    for opt in stages.optimizers:
        for key, owner in opt.state_owners.items():
            if owner is not None and opt.state[key].shape == leaves[owner].shape:
                assert opt.state[key].sharding == leaves[owner].sharding
            else:
                assert opt.state[key].is_fully_replicated


@pytest.mark.parametrize("name", ["clip twice", "prodigy"])
@pytest.mark.sample("clip twice")
def test_a_large_stage_is_updated_in_parts(name, monkeypatch):
    monkeypatch.setattr(parts, "SMALL_PART", 2)
    stages = assert_equals_one_process(CASES[name][0], small_model(), [[0, 0, 1, 0]])
    assert len(stages.exchanges[0][0][-1]) == 3  # a partial norm for each part


def test_tensors_may_be_joined_within_a_stage(monkeypatch):
    monkeypatch.setattr(parts, "SMALL_PART", 4)
    assert_equals_one_process(optax.flatten(ADAM), small_model(), [[1] * 4])


def test_state_moves_to_another_cut():
    optimizer, model = optax.inject_hyperparams(optax.sgd)(SCHEDULE, 0.9), small_model()
    accumulators = random_accumulators(model, 2)
    before = Stages(optimizer, model, TWO)
    before.step(accumulators[0])
    saved = jax.tree.map(np.array, before.state())
    after = Stages(optimizer, jax.tree.structure(model).unflatten(before.leaves()), GAPPED)
    for opt in after.optimizers:
        opt.state = {k: jax.device_put(saved[k].copy(), x.sharding) for k, x in opt.state.items()}
    after.step(accumulators[1])
    expected, _ = one_process(optimizer, model, accumulators)
    for actual, wanted in zip(after.leaves(), expected, strict=True):
        assert_close(actual, wanted, 1e-5)
