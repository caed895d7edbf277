"""Flax NNX modules as models, against the same modules trained by Flax in one process."""

import functools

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


def train_in_one_process(module, wrt=nnx.Param, parts=2):
    """Three steps, each of which passes the parts of the batch through the module in turn."""
    optimizer = nnx.Optimizer(module, OPTIMIZER, wrt=wrt)

    @nnx.jit
    def step(module, optimizer):
        def total(module):
            pairs = zip(np.split(X, parts), np.split(TARGETS, parts), strict=True)
            return sum(loss(module(x), targets) for x, targets in pairs) / parts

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
    ("make", "wrt", "stages", "parts"),
    [
        (unrolled, nnx.Param, 2, 1),
        (scanned, nnx.LoRAParam, 2, 2),
        pytest.param(unrolled, nnx.LoRAParam, 3, 2, marks=pytest.mark.full),
        pytest.param(scanned, nnx.Param, 3, 2, marks=pytest.mark.full),
    ],
)
@pytest.mark.sample("unrolled-Param-2-1")
async def test_a_module_trains_as_in_flax_and_takes_the_result_back(make, wrt, stages, parts):
    module, expected = make(nnx.Rngs(0)), make(nnx.Rngs(0))
    frozen = nnx.All(nnx.Param, nnx.Not(wrt))
    initial = jax.tree.map(np.array, nnx.state(module, frozen))
    options = {"per_microbatch": True} if parts == 2 else {"microbatches": None}
    async with trainer_of(pa.Model(module, trainable=wrt), stages, **options) as trainer:
        losses = [(await trainer.step(X, TARGETS)).loss for _ in range(3)]
        y = await trainer(X)
        nnx.update(module, await trainer.params())
        assert all(worker.leaves for worker in trainer.workers)
    assert_close(losses, train_in_one_process(expected, wrt, parts), rtol=1e-4)
    assert_close(nnx.state(module), nnx.state(expected), rtol=1e-3, atol=1e-5)
    assert_same_bits(nnx.state(module, frozen), initial)
    assert_close(y, expected(X), rtol=1e-3, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("scan", [False, pytest.param(True, marks=pytest.mark.full)])
async def test_dropout_has_fresh_masks_that_do_not_depend_on_the_cut(scan):
    rngs, x = nnx.Rngs(0), np.ones((2, 4096), np.float32)
    module = Scanned(Noisy, 3, rngs) if scan else nnx.Sequential(*[Noisy(rngs) for _ in range(3)])

    def kept(y, _):
        return y.mean(), y > 0

    masks = {}
    for stages in (1, 3):
        options = {"microbatches": 2, "has_aux": True, "launcher": pa.InProcess(), "example": x}
        model = pa.Model(module)
        async with pa.Trainer(model, kept, optax.sgd(0.0), stages=stages, **options) as trainer:
            steps = [await trainer.step(x, None) for _ in range(2)]
            masks[stages] = np.concatenate([step.aux for step in steps])
            assert_same_bits(await trainer(x), x)
    assert_same_bits(masks[1], masks[3])
    assert len(np.unique(masks[1], axis=0)) == 4
    np.testing.assert_allclose(masks[1].mean(1), 1 / 8, atol=0.03)  # three independent masks


@pytest.mark.full
async def test_init_may_build_a_module_and_a_checkpoint_keeps_its_statistics(tmp_path):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.body = Block(rngs)
            self.offset = nnx.Param(rngs.normal((4,)))
            self.initial_offset = nnx.Variable(self.offset[...])

    model = pa.Model(lambda net, x: net.body(x) + net.offset, init=lambda key: Net(nnx.Rngs(key)))
    async with trainer_of(model, microbatches=None) as trainer:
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


def frozen_norm(rngs):
    norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
    norm.mean[...] = jnp.full(4, 3.0)
    return nnx.Sequential(Block(rngs), norm, nnx.Linear(4, 4, rngs=rngs))


class Distilling(nnx.Module):
    def __init__(self, rngs):
        self.student = Block(rngs)
        self.teacher = nnx.Sequential(Block(rngs), nnx.Dropout(0.5, rngs=rngs))
        self.teacher.eval()

    def __call__(self, x):
        return self.student(x) - jax.lax.stop_gradient(self.teacher(x))


@pytest.mark.parametrize("make", [frozen_norm, Distilling])
@pytest.mark.full
async def test_a_step_keeps_the_modes_and_a_second_trainer_goes_on_from_the_first(make):
    module, expected = make(nnx.Rngs(0)), make(nnx.Rngs(0))
    model = pa.Model(module)
    async with trainer_of(model, microbatches=1) as trainer:
        losses = [(await trainer.step(X, TARGETS)).loss for _ in range(3)]
        nnx.update(module, await trainer.params())
    assert_close(losses, train_in_one_process(expected, parts=1), rtol=1e-4)
    kept = nnx.Not(nnx.RngState)
    assert_close(nnx.state(module, kept), nnx.state(expected, kept), rtol=1e-3, atol=1e-5)

    second = trainer_of(model, microbatches=None)
    nnx.update(module, nnx.state(make(nnx.Rngs(1))))  # too late to matter
    async with second:
        assert_close(await second(X), expected(X), rtol=1e-3, atol=1e-5)


@pytest.mark.full
async def test_eager_decoding_with_the_cache_that_params_gave():
    def make():
        options = {"dropout_rate": 0.1, "decode": False, "rngs": nnx.Rngs(0)}
        attention = nnx.MultiHeadAttention(2, 4, **options)  # its `deterministic` is None
        attention.init_cache((2, 4, 4))
        return attention

    def decoded(module):
        module.eval()
        return np.concatenate([module(x[:, i : i + 1], decode=True) for i in range(4)], 1)

    module, x = make(), X.reshape(2, 4, 4)
    async with trainer_of(pa.Model(module), 1, example=x, example_targets=x) as trainer:
        await trainer.step(x, x)
        nnx.update(module, await trainer.params())
    mask = nnx.make_causal_mask(x[..., 0])
    assert_close(decoded(module), module(x, mask=mask), rtol=1e-4, atol=1e-5)


class Averaging(nnx.Module):
    def __init__(self, kind, rngs):
        self.weight = nnx.Param(rngs.normal((4, 4)))
        self.average = kind(jnp.zeros((4, 4)))

    def __call__(self, x):
        self.average[...] = 0.5 * (self.average[...] + self.weight[...])
        return jnp.tanh(x @ self.weight[...])


@pytest.mark.parametrize("scan", [False, True])
def test_a_write_to_a_param_is_refused_by_name(scan):
    def explain(kind):
        make = functools.partial(Averaging, kind)
        module = Scanned(make, 2, nnx.Rngs(0)) if scan else make(nnx.Rngs(0))
        return pa.explain(pa.Model(module, trainable=nnx.PathContains("weight")), X, 1, train=True)

    with pytest.raises(ValueError, match=r"writes to the parameter (blocks\.)?average, "):
        explain(nnx.Param)
    assert len(explain(nnx.BatchStat).stages[0].leaves) == 1


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
@pytest.mark.sample("WeightNorm")
async def test_flaxs_normalized_weights_are_made_anew_in_each_call(name):
    module = getattr(nnx, name)(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    async with trainer_of(pa.Model(module), 1, microbatches=1) as trainer:
        found = await trainer.value_and_grad(X, TARGETS)
    expected = nnx.jit(nnx.value_and_grad(lambda module: loss(module(X), TARGETS)))(module)
    assert_close(found, expected, rtol=1e-4)


def in_a_loop(block, x):
    return nnx.fori_loop(0, 2, lambda _, pair: (pair[0], pair[0](pair[1])), (block, x))[1]


def while_small(block, x):
    def body(pair):
        return pair[0], 2 * pair[1] + pair[0](pair[1])

    return nnx.while_loop(lambda pair: pair[1].std() < 9, body, (block, x))[1]


def over_columns(block, x):
    def scale(x, bias):
        return x * bias[...].sum()

    return nnx.scan(scale, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)(x, block.kernel)


def in_bfloat16(block, x):
    nnx.update(block, jax.tree.map(lambda a: a.astype(jnp.bfloat16), nnx.state(block)))
    return block(x)


@pytest.mark.parametrize(
    "fn",
    [
        nnx.jit(nnx.remat(lambda block, x: block(x))),
        nnx.vmap(lambda block, x: block(x), in_axes=(None, 0)),
        lambda block, x: nnx.cond(x.sum() > 0, type(block).__call__, lambda _, x: x, block, x),
        in_a_loop,
        while_small,
        over_columns,
        in_bfloat16,
    ],
)
def test_a_transformation_that_writes_a_param_back_unchanged_is_no_write(fn):
    model = pa.Model(lambda block, x: fn(block, x.pop("x")), nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    assert len(pa.explain(model, {"x": X}, 1).stages[0].leaves) == 2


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
