"""The accelerators' path, selected on CPUs."""

import contextlib
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa
from pipeactor.train.programs import buckets
from pipeactor.train.stage import reducer
from pipeactor.transport.pulls.receiver import Receiver
from tests import oracle
from tests.scale import network
from tests.support import assert_close, assert_same_bits

HERE = pa.InProcess()


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setenv("PIPEACTOR_STAY_ON_DEVICE", "1")
    monkeypatch.setenv("PIPEACTOR_DISPATCH_AHEAD", "1")
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)


@contextlib.contextmanager
def uploads(capfd):
    """The shapes of the floating arrays that any thread copies from the host to a device."""
    shapes = set()
    capfd.readouterr()
    jax.config.update("jax_transfer_guard_host_to_device", "log_explicit")
    try:
        yield shapes
    finally:
        jax.config.update("jax_transfer_guard_host_to_device", None)
    shapes.update(re.findall(r"host-to-device .*?float32\[(.*?)\]", capfd.readouterr().err))


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(options, marks=pytest.mark.full)
            for options in (
                {"schedule": "zb-v", "replicas": 3},
                {"schedule": "interleaved", "devices": 2},
                {"schedule": "zb-h1", "shard_optimizer": True},
                {"schedule": "gpipe", "stack": 2},
                {"schedule": "dualpipe-v", "microbatches": 3, "shard_optimizer": True},
            )
        ),
    ],
)
@pytest.mark.full
async def test_no_activation_gradient_or_weight_passes_through_the_host(options, capfd):
    reference, batch = network.OneProcess(), network.batch(12)
    async with network.trainer(**{"replicas": 2, "launcher": HERE} | options) as trainer:
        await network.step_both(trainer, reference, network.batch(1), batch)
        with uploads(capfd) as shapes:
            await trainer.step(*batch)
            await trainer.evaluate(*batch)  # it runs after the commit
            jax.device_put(np.ones(77, np.float32))
        assert "77" in shapes and not [shape for shape in shapes if "," in shape]
        reference.step(*batch)
        assert_close(await trainer.value_and_grad(*batch), reference.value_and_grad(*batch), 1e-4)
        for _ in range(2):
            assert_close(await trainer([]), reference.by_layer, 1e-4, 1e-5)


async def test_the_guard_sees_the_sum_that_cpus_make_in_host_memory(capfd, monkeypatch):
    monkeypatch.setenv("PIPEACTOR_STAY_ON_DEVICE", "0")
    layers = [pa.Layer(lambda w, i: w[i], np.ones((5, 7), np.float32))]
    options = {"replicas": 2, "microbatches": 1, "launcher": HERE}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.1), **options) as trainer:
        with uploads(capfd) as shapes:
            await trainer.step(np.arange(2), None)
    assert "5,7" in shapes


@pytest.mark.full
async def test_buckets_leave_during_the_backward_pass_and_a_failure_drains_them(tmp_path):
    def picky(_, x):
        if (x == 7).all():
            raise ValueError("sevens")
        return x

    params, (x, targets), optimizer = oracle.dense_params(3), oracle.batch(4), optax.sgd(0.1)
    layers = [pa.Layer(picky, jit=False), *(pa.Layer(oracle.dense, p) for p in params)]
    options = {"stages": 1, "replicas": 2, "microbatches": 2, "launcher": HERE}
    async with pa.Trainer(layers, oracle.squared_error, optimizer, **options) as trainer:
        first = await trainer.value_and_grad(x, targets)
        # Given so, the plain layer runs within the passes, and replica 0 sends all its buckets.
        bad = (pa.Microbatches(np.split(a, 4)) for a in (np.float32([*x[:3], [7] * 4]), targets))
        with pytest.raises(pa.StageError, match="sevens"):
            await trainer.step(*bad)
        async with trainer.trace(tmp_path / "trace.json"):
            assert_same_bits(await trainer.value_and_grad(x, targets), first)
    loss, grads = oracle.value_and_grad(
        [oracle.dense] * 3, params, oracle.squared_error, x, targets
    )
    assert_close(first, (loss, [None, *grads]))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    fused = (e for e in events if e.get("cat") == "forward" and e["pid"] == 0)
    last = max(fused, key=lambda e: e["ts"])
    sent = [e["ts"] for e in events if e.get("args", {}).get("from") == 0]
    assert sum(last["ts"] < time < last["ts"] + last["dur"] for time in sent) > 1


async def test_a_stack_with_a_weightless_microbatch_runs_again_without_its_first_buckets():
    def masked(y, mask):
        return (y**2 * mask / mask).sum(), mask.sum()

    options = {"replicas": 2, "microbatches": 2, "stack": 2, "launcher": HERE}
    layers = [pa.Layer(lambda w, x: w * x, np.float32([2]))]
    async with pa.Trainer(layers, masked, optax.sgd(0.1), **options) as trainer:
        batch = np.float32([[1, 2, 3, 4], [1, 1, 0, 1]])
        await trainer.step(*(pa.Microbatches(np.split(array, 4)) for array in batch))
        assert_close(await trainer.params(), [np.float32([2 - 0.1 * 4 * (1 + 4 + 16) / 3])])


def too_large(number):
    """It needs 256 TiB for a moment, which is more than a process can address."""
    row, count = jnp.arange(2.0**23) * number, number.astype(int)
    return jax.lax.fori_loop(0, count, lambda i, a: a.at[i, i].set(1), row[:, None] * row)[count, 5]


async def test_running_out_of_memory_suggests_remedies_and_changes_nothing(monkeypatch):
    def greedy(w, x):
        return w * (x + too_large(jax.lax.stop_gradient(x[0])) if len(x) == 3 else x)

    def refuse(self, offer):
        monkeypatch.setattr(Receiver, "_pull", pull)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes")

    layers, pull = [pa.Layer(greedy, np.float32(1))] * 2, Receiver._pull
    options = {"stages": 2, "microbatches": 1, "launcher": HERE, "memory": 1 << 60}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(0.5), **options) as trainer:
        large, small = np.ones(3, np.float32), np.ones(2, np.float32)
        for run in (lambda x: trainer.step(x, None), trainer):
            with pytest.raises(pa.StageError, match=r"(?s)stage 0.*ran out of memory.*checkpoint"):
                await run(large)
            monkeypatch.setattr(Receiver, "_pull", refuse)
            with pytest.raises(pa.StageError, match=r"(?s)stage 1.*ran out of memory"):
                await run(small)
        assert (await trainer.step(small, None)).step == 1
        assert_close(await trainer.params(), [0.5, 0.5])


async def test_an_update_without_room_fails_before_it_overwrites_anything():
    def update(grads, state, params):
        return [grads[0] * too_large(grads[0][0])], state

    optimizer = optax.GradientTransformation(lambda _: (), update)
    layers, x = [pa.Layer(lambda w, x: w * x, np.float32([1, 2]))], np.ones((1, 2), np.float32)
    options = {"microbatches": 1, "launcher": HERE}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optimizer, **options) as trainer:
        with pytest.raises(pa.StageError, match="ran out of memory"):
            await trainer.step(x, None)
        assert_close(await trainer(x), np.float32([[1, 2]]))


async def test_replicas_that_would_sum_in_different_ways_do_not_start(monkeypatch):
    answers = [True, False]
    monkeypatch.setattr(reducer, "stays_on_device", lambda _: answers.pop())
    layers = [pa.Layer(lambda w, x: w * x, np.float32(1))]
    with pytest.raises(pa.PipelineError, match="PIPEACTOR_STAY_ON_DEVICE"):
        await pa.Trainer(
            layers, oracle.squared_error, optax.sgd(1), replicas=2, launcher=HERE
        ).start()
