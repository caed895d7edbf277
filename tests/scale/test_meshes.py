"""A script that is written for FSDP and tensor parallelism, on each stage's own mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeactor as pa
from pipeactor.train.stage.training import Training
from tests import oracle
from tests.support import assert_close, assert_same_bits

AXES = {"data": 2, "model": 2}
SPECS = {"up": P("data", "model"), "down": P("model", "data")}
X, TARGETS = oracle.batch(8, width=8)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
RANDOM = np.random.default_rng(0)
PARAMS = [
    {"up": RANDOM.normal(size=(8, 16)) / 4, "down": RANDOM.normal(size=(16, 8)) / 4}
    for _ in range(2)
]
PARAMS = jax.tree.map(np.float32, PARAMS)


def users_mesh():
    return Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))


def plain(w, h):
    return h + jnp.tanh(h @ w["up"]) @ w["down"]


def blocks(mesh):
    """One has constraints, with and without the script's mesh, and one a 2-D `shard_map`."""

    def constrained(w, h):
        h = jax.lax.with_sharding_constraint(h, NamedSharding(mesh, P("data")))
        hidden = jax.lax.with_sharding_constraint(h @ w["up"], P("data", "model"))
        return jax.lax.with_sharding_constraint(
            h + jnp.tanh(hidden) @ w["down"], P("data", "model")
        )

    def by_hand(w, h):
        def local(up, down, h):
            up, down = (
                jax.lax.all_gather(a, "data", axis=i, tiled=True) for i, a in enumerate([up, down])
            )
            return h + jax.lax.psum(jnp.tanh(h @ up) @ down, "model")

        specs = {"in_specs": (*SPECS.values(), P("data")), "out_specs": P("data")}
        return jax.shard_map(local, mesh=mesh, **specs)(w["up"], w["down"], h)

    return constrained, by_hand


def model_for(form):
    mesh = users_mesh()
    first, second = functions = blocks(mesh)

    def placed(params):
        return jax.device_put(params, {k: NamedSharding(mesh, spec) for k, spec in SPECS.items()})

    def fn(params, x):
        return second(params[1], first(params[0], x))

    def init(key, params):
        return placed(jax.tree.map(jnp.asarray, params))

    if form == "model":
        return pa.Model(fn, list(map(placed, PARAMS)))
    if form == "model-init":
        return pa.Model(fn, init=lambda key: [init(key, each) for each in PARAMS])
    return [
        pa.Layer(functions[0], placed(PARAMS[0])),
        pa.Layer(functions[1], init=lambda key: init(key, PARAMS[1])),
    ]


def expected():
    def gradient(params):
        return oracle.value_and_grad([plain] * 2, params, oracle.squared_error, X, TARGETS)

    losses, _, params = oracle.train(gradient, PARAMS, OPTIMIZER, 2)
    return losses, params


def trainer_of(model, **options):
    options = {"stages": 2, "mesh": AXES, "launcher": pa.InProcess(), "example": X, **options}
    return pa.Trainer(model, oracle.squared_error, OPTIMIZER, example_targets=TARGETS, **options)


@pytest.fixture
def stages(monkeypatch):
    def init_optimizer(training, session, usual=Training.init_optimizer):
        found.append(training)
        usual(training, session)

    found = []
    monkeypatch.setattr(Training, "init_optimizer", init_optimizer)
    return found


def shares(training):
    """Of each matrix among the weights, the gradients and the moments, what a device holds."""
    held = training._model.weights.arrays, training._grad_accumulators, training.optimizer.state
    return [a.addressable_data(0).size / a.size for a in jax.tree.leaves(held) if a.ndim == 2]


@pytest.mark.quick
@pytest.mark.parametrize("form", ["model", "model-init", "layers"])
async def test_a_device_holds_only_its_part_and_the_step_is_that_of_one_process(form, stages):
    async with trainer_of(model_for(form)) as trainer:
        losses = [(await trainer.step(X, TARGETS)).loss for _ in range(2)]
        assert_close((losses, await trainer.params()), expected(), atol=1e-5)
        assert [shares(each) for each in stages] == [[0.25] * 8] * 2
        assert trainer.plan.step == "one pass" and trainer.plan.microbatches > 1
        y = plain((params := await trainer.params())[1], plain(params[0], X))
        assert_close(
            await trainer.evaluate(X, TARGETS), oracle.squared_error(y, TARGETS), atol=1e-5
        )


@pytest.mark.parametrize(
    ("form", "options"),
    [("layers", {}), ("model", {"shards": 2}), ("model", {"replicas": 2, "shard_optimizer": True})],
)
@pytest.mark.sample("layers-options0")
async def test_stages_in_processes_and_a_checkpoint_under_another_mesh(form, options, tmp_path):
    async with trainer_of(model_for(form), launcher=pa.Local(), **options) as trainer:
        losses = [(await trainer.step(X, TARGETS)).loss for _ in range(2)]
        assert_close((losses, await trainer.params()), expected(), atol=1e-5)
        await trainer.save(tmp_path)
        saved = await trainer.params(), await trainer.optimizer_state()
    specs = {"up": P(None, "all"), "down": P("all")}
    other = [pa.Layer(plain, each, specs=specs) for each in PARAMS]
    if form == "model":
        other = pa.Model(lambda ws, x: plain(ws[1], plain(ws[0], x)), PARAMS, specs=[specs] * 2)
    options = {"stages": 1, "mesh": {"all": 4}, "launcher": pa.InProcess()}
    options |= {"example": X} if form == "model" else {}
    async with pa.Trainer(other, oracle.squared_error, OPTIMIZER, **options) as trainer:
        await trainer.restore(tmp_path)
        assert_same_bits((await trainer.params(), await trainer.optimizer_state()), saved)


@pytest.mark.parametrize("built", [False, True])
async def test_nnx_annotations_are_kept(built, stages):
    from flax import nnx

    def init(key):
        def linear(*spec):
            kernel = nnx.with_partitioning(nnx.initializers.constant(0.1), spec)
            return nnx.Linear(8, 8, use_bias=False, kernel_init=kernel, rngs=nnx.Rngs(key))

        return nnx.Sequential(linear("data", "model"), linear("model", None))

    model = pa.Model(lambda module, x: module(x), init=init)
    with jax.set_mesh(users_mesh()):  # as the script has it
        trainer = trainer_of(pa.Model(init(jax.random.key(0))) if built else model)
        async with trainer:
            loss = await trainer.evaluate(X, TARGETS)
            held = sorted(set(shares(each)).pop() for each in stages)
    assert held == [0.25, 0.5]
    assert_close(loss, oracle.squared_error(X @ np.full((8, 8), 0.08), TARGETS))


@pytest.mark.parametrize("form", ["specs", "array", "constraint", "layers"])
async def test_an_axis_that_the_mesh_lacks_is_named_with_the_mesh(form):
    def constrained(w, x):
        return jax.lax.with_sharding_constraint(plain(w, x), P("data"))

    model = {
        "specs": lambda: pa.Model(plain, PARAMS[0], specs=SPECS),
        "array": lambda: model_for("model"),
        "constraint": lambda: pa.Model(constrained, PARAMS[0]),
        "layers": lambda: [pa.Layer(plain, PARAMS[0], specs=SPECS)],
    }[form]()
    with pytest.raises(ValueError, match=r"(?s)data.*\{'fsdp': 2, 'model': 2\}"):
        await trainer_of(model, stages=1, mesh={"fsdp": 2, "model": 2}).start()
