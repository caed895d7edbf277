"""The optimizer's state when weights, or the state itself, are set from outside."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests import oracle
from tests.support import Losable, assert_close, assert_same_bits

X, TARGETS = oracle.batch(8)
SHARDED = {"replicas": 2, "shard_optimizer": True}


def anchored():
    """SGD on a master copy, with a moment, and a rate from the norm of all initial weights."""

    def init(params):
        zeros = optax.tree.zeros_like(params)
        return {"master": params, "moment": zeros, "rate": 1 / optax.tree.norm(params)}

    def update(grads, state, params):
        moment = jax.tree.map(lambda m, g: m / 2 + g, state["moment"], grads)
        master = jax.tree.map(lambda p, m: p - state["rate"] * m, state["master"], moment)
        return optax.tree.sub(master, params), state | {"master": master, "moment": moment}

    return optax.GradientTransformation(init, update)


def scanned(params, x):
    return jax.lax.scan(lambda h, p: (oracle.dense(p, h), None), x, params)[0]


def looped(params, x):
    for p in params:
        x = oracle.dense(p, x)
    return x


class Run:
    """A trainer, and the same training in one process."""

    def __init__(self, kind, optimizer, **options):
        self.kind, self.optimizer = kind, optimizer
        self.params = self.draw(0)
        self.state, fn = optimizer.init(self.params), scanned if kind == "model" else looped
        self.grad = jax.jit(jax.grad(lambda p: oracle.squared_error(fn(p, X), TARGETS)))
        if kind == "model":
            model, options["example"] = pa.Model(scanned, self.params), X
            options["example_targets"] = TARGETS
        else:
            model = [pa.Layer(oracle.dense, p) for p in self.params]
        options = {"stages": 2, "microbatches": 2, "launcher": pa.InProcess(), **options}
        self.trainer = pa.Trainer(model, oracle.squared_error, optimizer, **options)

    def draw(self, seed):
        params = oracle.dense_params(2, seed=seed)
        return jax.tree.map(lambda *x: np.stack(x), *params) if self.kind == "model" else params

    async def step(self):
        updates, self.state = self.optimizer.update(self.grad(self.params), self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)
        await self.trainer.step(X, TARGETS)
        assert_close(await self.trainer.params(), self.params, 1e-4, 1e-5)
        assert_close(await self.trainer.optimizer_state(), self.state, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("layers", {}), ("model", SHARDED), pytest.param("layers", SHARDED, marks=pytest.mark.full)],
)
@pytest.mark.sample("layers-options0")
async def test_what_init_takes_from_the_weights_follows_them_through_a_recovery(kind, options):
    launcher = Losable()
    run = Run(kind, anchored(), launcher=launcher, restarts=1, **options)
    async with run.trainer as trainer:
        await run.step()
        # The master copy of a leaf that is not set stays, even where it differs from the leaf.
        master = jax.tree.map(lambda p: np.asarray(p) + 1, run.state["master"])
        await trainer.set_optimizer_state({"master": master, "moment": None, "rate": None})
        new = jax.tree.map_with_path(lambda k, p: p if k[-1].key == "w" else None, run.draw(1))
        await trainer.set_params(new)

        def updated(tree):
            return jax.tree.map(lambda old, p: old if p is None else p, tree, new)

        run.params = updated(run.params)
        run.state |= {"master": updated(master), "rate": 1 / optax.tree.norm(run.params)}
        await run.step()
        await launcher.lose(1)
        await run.step()


@pytest.mark.full
async def test_schedule_free_starts_from_the_restored_weights(tmp_path):
    optimizer = optax.contrib.schedule_free_adamw(0.1)
    source, run = Run("layers", optax.sgd(1.0)), Run("layers", optimizer)
    async with source.trainer, run.trainer as trainer:
        await source.step()
        await source.trainer.save(tmp_path)
        for options in ({"optimizer": False}, {"strict": False}):
            await trainer.restore(tmp_path, **options)
            run.params, run.state = source.params, run.state._replace(z=source.params)
            await run.step()
            await run.step()
        await trainer.save(tmp_path)
        await trainer.restore(tmp_path, strict=False)  # what the checkpoint has is not made anew
        await run.step()


@pytest.mark.full
async def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    optimizer = optax.chain(
        optax.add_noise(0.1, 0.5, key=0), optax.inject_hyperparams(optax.sgd)(0.1, 0.9)
    )
    run = Run("layers", optimizer)
    async with run.trainer as trainer:
        await trainer.step(X, TARGETS)
        noise, injected = await trainer.optimizer_state()
        for state, error, words in [
            (
                (noise._replace(count=np.ones(2, "i4")), None),
                ValueError,
                r"state\[0\].count is int",
            ),
            ((noise._replace(count="1"), None), TypeError, "must be an array"),
            ((noise,), ValueError, r"like optimizer_state\(\).*lacks state\[1\]"),
            ((noise, injected, np.ones(1)), ValueError, r"no array at state\[2\]"),
        ]:
            with pytest.raises(error, match=words):
                await trainer.set_optimizer_state(state)
        assert_same_bits((await trainer.optimizer_state())[1], injected)

        run.state[1].hyperparams["learning_rate"] = 0.5
        await trainer.set_params(run.params)
        await trainer.set_optimizer_state(run.state)
        updates, _ = optimizer.update(run.grad(run.params), run.state, run.params)
        await trainer.step(X, TARGETS)
        assert_close(await trainer.params(), optax.apply_updates(run.params, updates))


def test_a_state_from_init_fits_although_an_update_widens_its_types():
    optimizer = optax.chain(optax.scale(jnp.float32(2)), optax.trace(0.5))
    layers = [pa.Layer(lambda p, x: p * x, jnp.ones((), jnp.bfloat16))]
    options = {"microbatches": 1, "launcher": pa.InProcess()}
    with pa.blocking.Trainer(layers, lambda y, _: y.mean(), optimizer, **options) as trainer:
        trainer.step(np.ones(1), None)
        trainer.set_optimizer_state(optimizer.init(trainer.params()))
        assert_same_bits(trainer.optimizer_state()[1].trace, [np.float32(0)])
