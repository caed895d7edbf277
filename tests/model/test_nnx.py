"""Flax NNX modules as models, against the same modules trained by Flax in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from tests.support import assert_close, assert_same_bits, finished, python

nnx = pytest.importorskip("flax.nnx")

X, TARGETS = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
OPTIMIZER = optax.adamw(0.01, weight_decay=0.1)


def loss(y, targets):
    return ((y - targets) ** 2).mean()


def trainer_of(model, stages=2, optimizer=OPTIMIZER, **options):
    options = {"microbatches": 2, "example": X, "launcher": pa.InProcess(), **options}
    return pa.Trainer(model, loss, optimizer, stages=stages, **options)


def train_in_one_process(module, wrt=nnx.Param):
    """Three steps, each of which passes the two halves of the batch through the module in turn."""
    module.train()
    optimizer = nnx.Optimizer(module, OPTIMIZER, wrt=wrt)

    @nnx.jit
    def step(module, optimizer):
        def total(module):
            return (loss(module(X[:4]), TARGETS[:4]) + loss(module(X[4:]), TARGETS[4:])) / 2

        value, grads = nnx.value_and_grad(total, argnums=nnx.DiffState(0, wrt))(module)
        optimizer.update(module, grads)
        return value

    losses = [float(step(module, optimizer)) for _ in range(3)]
    module.eval()
    return losses


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.LoRALinear(4, 4, lora_rank=2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.norm(self.linear(x)))


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.scale = nnx.Param(jnp.ones(()))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.scale * x)


class Scanned(nnx.Module):
    def __init__(self, block, count, rngs):
        self.blocks = nnx.split_rngs(splits=count)(nnx.vmap(block))(rngs)

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)


def unrolled(rngs):
    first, second = Block(rngs), Block(rngs)
    second.linear.kernel = first.linear.kernel  # one variable at two places
    return nnx.Sequential(first, second)


def scanned(rngs):
    return Scanned(Block, 3, rngs)


@pytest.mark.parametrize(
    ("make", "wrt", "stages"),
    [
        pytest.param(unrolled, nnx.Param, 2, marks=pytest.mark.full),
        (scanned, nnx.LoRAParam, 2),
        pytest.param(unrolled, nnx.LoRAParam, 3, marks=pytest.mark.full),
        pytest.param(scanned, nnx.Param, 3, marks=pytest.mark.full),
    ],
)
async def test_a_module_trains_as_in_flax_and_takes_the_result_back(make, wrt, stages):
    module, expected = make(nnx.Rngs(0)), make(nnx.Rngs(0))
    frozen = nnx.All(nnx.Param, nnx.Not(wrt))
    initial = jax.tree.map(np.array, nnx.state(module, frozen))
    async with trainer_of(pa.Model(module, trainable=wrt), stages) as trainer:
        losses = [(await trainer.step(X, TARGETS)).loss for _ in range(3)]
        y = await trainer(X)
        nnx.update(module, await trainer.params())
        assert all(worker.leaves for worker in trainer.workers)
    assert_close(losses, train_in_one_process(expected, wrt), rtol=1e-4)
    assert_close(nnx.state(module), nnx.state(expected), rtol=1e-3, atol=1e-5)
    assert_same_bits(nnx.state(module, frozen), initial)
    assert_close(y, expected(X), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("scan", [False, pytest.param(True, marks=pytest.mark.full)])
async def test_dropout_has_fresh_masks_that_do_not_depend_on_the_cut(scan):
    rngs, x = nnx.Rngs(0), np.ones((2, 4096), np.float32)
    module = Scanned(Noisy, 3, rngs) if scan else nnx.Sequential(*[Noisy(rngs) for _ in range(3)])

    def kept(y, rows):  # each microbatch reports its output in a row of its own
        return y.mean(), 2 * rows.T * (y > 0)

    masks = {}
    for stages in (1, 3):
        options = {"microbatches": 2, "has_aux": True, "launcher": pa.InProcess(), "example": x}
        async with pa.Trainer(
            pa.Model(module),
            kept,
            optax.sgd(0.0),
            stages=stages,
            example_targets=np.eye(2),
            **options,
        ) as trainer:
            steps = [await trainer.step(x, np.eye(2)) for _ in range(2)]
            masks[stages] = np.concatenate([step.aux for step in steps])
            assert_same_bits(await trainer(x), x)
    assert_same_bits(masks[1], masks[3])
    assert len(np.unique(masks[1], axis=0)) == 4
    np.testing.assert_allclose(masks[1].mean(1), 1 / 8, atol=0.03)  # three independent masks


async def test_init_may_build_a_module_and_a_checkpoint_keeps_its_statistics(tmp_path):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.body = Block(rngs)
            self.offset = nnx.Param(rngs.normal((4,)))
            self.initial_offset = nnx.Variable(self.offset[...])

    model = pa.Model(lambda net, x: net.body(x) + net.offset, init=lambda key: Net(nnx.Rngs(key)))
    async with trainer_of(model) as trainer:
        initial = await trainer.params()
        await trainer.step(X, TARGETS)
        trained = await trainer.params()
        await trainer.save(tmp_path)
    assert_same_bits(initial["offset"][...], initial["initial_offset"][...])
    assert np.abs(trained["body"]["norm"]["mean"][...]).min() > 0
    async with pa.Pipeline(model, stages=1, example=X, launcher=pa.InProcess()) as pipe:
        assert_same_bits(await pipe.params(), initial)
        await pipe.restore(tmp_path)
        assert_same_bits(await pipe.params(), trained)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
async def test_a_function_of_modules_keeps_its_keywords_its_state_and_what_it_sows():
    class Sowing(nnx.Module):
        def __init__(self):
            self.train = "a flag of the user's"
            self.scale = nnx.Param(jnp.float32(2))

        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return self.scale * x

    def fn(modules, x, *, key, train, state):
        y = modules["b"](modules["a"](x))
        (seen,) = modules["b"].seen.get_value()
        return (y + state, seen, train, jax.random.uniform(key)), state + 1

    modules = {"a": Sowing(), "b": Sowing()}
    modules["b"](100.0)  # tried out once
    model, one = pa.Model(fn, modules, state=lambda: jnp.float32(0)), np.float32(1)
    async with pa.Pipeline(model, stages=2, example=one, launcher=pa.InProcess()) as pipe:
        async with pipe.sequence() as seq:
            first, second = await seq(one), await seq(one)
    assert (first[:3], second[:3]) == ((4, 2, False), (5, 2, False))
    assert first[3] != second[3]


class Adapter(nnx.Variable):
    pass


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        (nnx.PathContains("norm"), {"norm.bias", "norm.scale"}),
        ((Adapter, nnx.LoRAParam), {"extra", "linear.lora.lora_a", "linear.lora.lora_b"}),
        (lambda path, _: path[-1] == "kernel", {"linear.kernel"}),
        ({"linear": False, "norm": {"bias": True, "scale": False}}, {"norm.bias"}),
    ],
)
def test_trainable_picks_weights_and_never_statistics(trainable, expected):
    module = Block(nnx.Rngs(0))
    module.extra = Adapter(jnp.ones(4))
    flags = nnx.to_flat_state(pa.Model(module, trainable=trainable).layer.trainable)
    assert {".".join(path) for path, flag in flags if flag} == expected


def test_a_train_flag_that_is_never_given_gets_a_warning(caplog):
    class Net(nnx.Module):
        def __call__(self, x, train=False):
            return x

    pa.Model(Net())
    assert "never given train" in caplog.text


def test_bad_arguments():
    block = Block(nnx.Rngs(0))
    with pytest.raises(ValueError, match="brings its own parameters"):
        pa.Model(block, {"w": X})
    with pytest.raises(TypeError, match=r"has no __call__.*Model\(fn, module\)"):
        pa.Model(nnx.Dict(block=block))
    with pytest.raises(TypeError, match="an NNX filter or bools"):
        pa.Model(block, trainable=3)
    with pytest.raises(ValueError, match=r"no entry for norm\.bias"):
        pa.Model(block, trainable={"linear": True})


async def test_a_model_imports_no_framework():
    program = (
        "import sys, pipeactor as pa; pa.Model(lambda p, x: x, init=lambda key: key);"
        "print({'flax', 'equinox', 'keras'} & set(sys.modules))"
    )
    with python("-c", program) as process:
        assert (await finished(process))[:2] == (0, "set()\n")
