"""Ray probes outside addresses when it starts, so every scenario with it runs in isolation."""

import asyncio
import importlib.util
import os
import signal
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import psutil
import pytest

import pipeactor as pa
from pipeactor.demo import model
from pipeactor.launch import tpu
from pipeactor.launch.ray import bundles
from tests.scale import isolation
from tests.support import assert_close, eventually, finished, is_running, python

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
NODE = {"num_cpus": 2, "object_store_memory": 80 << 20, "include_dashboard": False}
NODE |= {"num_gpus": 2, "resources": {"TPU": 4}}  # Ray only counts them, so they need not exist
IDENTITY = [pa.Layer(lambda _, x: x)]


def node_of(pid):
    """The raylet, whose child is the actor, whose child is the stage."""
    return psutil.Process(pid).parent().ppid()


async def until_all_is_free(ray, pids):
    def is_free():
        states = {group["state"] for group in ray.util.placement_group_table().values()}
        return states <= {"REMOVED"} and ray.available_resources().get("CPU") == 4

    await eventually(lambda: not any(map(is_running, pids)) and is_free())


async def train_the_demo_and_lose_an_actor(ray, folder):
    layers, optimizer = model.make_layers(), optax.sgd(0.05, momentum=0.9)

    @jax.jit
    def step(params, state, x, targets):
        def loss(params):
            y = x
            for layer, own in zip(layers, params, strict=True):
                y = layer.fn(own, y)
            return model.loss(y, targets)

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    options = {"stages": 2, "microbatches": 2, "restarts": 1, "snapshot_every": 2}
    launcher = pa.Ray(resources={"CPU": 2})
    trainer = pa.Trainer(
        layers, model.loss, optimizer, launcher=launcher, snapshot_dir=folder, **options
    )
    async with trainer:
        pids = [worker.pid for worker in trainer.workers]
        assert node_of(pids[0]) != node_of(pids[1])
        params = await trainer.params()
        state = optimizer.init(params)
        for i in range(5):
            if i == 3:
                os.kill(pids[1], signal.SIGSTOP)  # so that it cannot leave by itself
                psutil.Process(pids[1]).parent().kill()
            x, targets = np.random.default_rng(i).integers(256, size=(2, 4, 8), dtype="i4")
            params, state, expected = step(params, state, x, targets)
            assert_close((await trainer.step(x, targets)).loss, expected, 1e-4)
        assert_close(await trainer.params(), params, 1e-3, 1e-5)
        assert [worker.pid in pids for worker in trainer.workers] == [True, False]
        assert not is_running(pids[1])
        pids += [trainer.workers[1].pid]
        pids += [psutil.Process(worker.pid).ppid() for worker in trainer.workers]
    await until_all_is_free(ray, pids)


async def spawn_two_slices(ray):
    def main(group):
        names = ("COORDINATOR_ADDRESS", "NUM_SLICES", "SLICE_ID", "PORT")
        node = psutil.Process().parent().ppid()
        return node, [os.environ[f"MEGASCALE_{name}"] for name in names], dict(os.environ)

    def own_gpu(env):
        return env["CUDA_VISIBLE_DEVICES"].split(",")[int(env["JAX_LOCAL_DEVICE_IDS"])]

    env = {"JAX_PLATFORMS": "cpu", "MEGASCALE_PORT": "9000"}
    env |= {"CUDA_VISIBLE_DEVICES": "7", "TPU_VISIBLE_CHIPS": "7"}  # Ray's assignment wins
    launcher = pa.Ray({"CPU": 1, "GPU": 1, "TPU": 2}, platform="tpu", env=env, num_slices=2)
    (first, zero, a), (second, one, b) = await pa.spawn(main, pa.Topology(shards=2), launcher)
    assert first == second
    assert a["CUDA_VISIBLE_DEVICES"] == b["CUDA_VISIBLE_DEVICES"]
    assert {own_gpu(a), own_gpu(b)} == {"0", "1"}
    assert {a["TPU_VISIBLE_CHIPS"], b["TPU_VISIBLE_CHIPS"]} == {"0,1", "2,3"}
    assert a["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,2,1"
    assert a["TPU_PROCESS_PORT"] != b["TPU_PROCESS_PORT"]
    assert (zero, one) == (["127.0.0.1", "2", "0", "9000"], ["127.0.0.1", "2", "1", "9000"])
    await until_all_is_free(ray, [])


async def take_a_whole_host_of_a_slice():
    env = {"JAX_PLATFORMS": "cpu"}
    (seen,) = await pa.spawn(
        lambda _: dict(os.environ), pa.Topology(), pa.Ray({"TPU": 4}, platform="tpu", env=env)
    )
    assert (seen["TPU_VISIBLE_CHIPS"], seen["TPU_WORKER_HOSTNAMES"]) == ("0,1,2,3", "localhost")
    assert (seen["TPU_CHIPS_PER_PROCESS_BOUNDS"], seen["TPU_PROCESS_BOUNDS"]) == ("2,2,1", "1,1,1")
    assert "TPU_VISIBLE_DEVICES" not in seen


async def ask_for_too_much(ray):
    for resources in ({"CPU": 3}, {"GPU": 3}, {"CPU": 1, "licence": 1}):
        with pytest.raises(ValueError, match="can never meet"):
            await pa.Pipeline(IDENTITY, stages=1, launcher=pa.Ray(resources)).start()
    taken = ray.util.placement_group([{"CPU": 2}] * 2)
    await taken.ready()
    with pytest.raises(pa.StageTimeout):
        await pa.Pipeline(IDENTITY, stages=1, launcher=pa.Ray(), start_timeout=1.5).start()
    ray.util.remove_placement_group(taken)
    await until_all_is_free(ray, [])


async def replace_a_node(ray, cluster):
    (doomed,) = cluster.worker_nodes
    layers = [pa.Layer(lambda _, x: x + 1, jit=False)] * 2
    async with pa.Pipeline(layers, stages=2, restarts=1, launcher=pa.Ray({"CPU": 2})) as pipe:
        before = {node_of(worker.pid) for worker in pipe.workers}
        cluster.remove_node(doomed)
        await eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
        await eventually(lambda: not all(is_running(worker.pid) for worker in pipe.workers))
        call = asyncio.create_task(pipe(0))
        # The case itself: for a while, the cluster cannot hold the pipeline.
        assert not (await asyncio.wait([call], timeout=3))[0], call
        cluster.add_node(**NODE)
        assert await call == 2
        assert len({node_of(worker.pid) for worker in pipe.workers} - before) == 1


async def go_on_without_a_node(folder):
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(**NODE)
    ray.init(address=cluster.address)
    layers, launcher = [pa.Layer(lambda p, x: x + p, np.float32(0))] * 2, pa.Ray({"CPU": 2})
    options = {"stages": 2, "min_stages": 1, "launcher": launcher, "snapshot_dir": folder}
    async with pa.Trainer(layers, lambda y, _: y.mean(), optax.sgd(1.0), **options) as trainer:
        await trainer.step(np.zeros(8), None)
        cluster.remove_node(*cluster.worker_nodes)
        await trainer.step(np.zeros(8), None)
        assert (len(trainer.workers), await trainer.params()) == (1, [-2, -2])
        await eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
        with pytest.raises(pa.PipelineError, match=r"(?s)goes on with 1.*can never meet"):
            await trainer.resize(2)
        cluster.add_node(**NODE)
        await trainer.resize(2)
        assert (len(trainer.workers), await trainer.params()) == (2, [-2, -2])
    ray.shutdown()
    cluster.shutdown()


async def on_two_nodes(folder):
    os.environ["MEGASCALE_SLICE_ID"] = "7"  # left by an earlier job, and inherited by the nodes
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(**NODE)
    ray.init(address=cluster.address)
    await ask_for_too_much(ray)
    await spawn_two_slices(ray)
    await take_a_whole_host_of_a_slice()
    await train_the_demo_and_lose_an_actor(ray, folder)
    await replace_a_node(ray, cluster)
    assert ray.is_initialized()
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def ray_folder(monkeypatch):
    """Ray's sockets need a short path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_worker_niceness", "0")  # or tests that run beside it starve it
        yield folder


@pytest.mark.full
@needs_ray
@pytest.mark.privileged
@pytest.mark.timeout(300)
def test_a_cluster_of_two_nodes(ray_folder):
    isolation.run(on_two_nodes, ray_folder, seconds=290)


@needs_ray
@pytest.mark.privileged
@pytest.mark.full
@pytest.mark.timeout(300)
def test_a_trainer_goes_on_without_a_node_and_grows_again(ray_folder):
    isolation.run(go_on_without_a_node, ray_folder, seconds=290)


async def on_a_cluster_of_its_own(folder):
    import ray

    Path(folder, "beside.py").write_text(
        "import os, sys\n"
        "def fn(_, x):\n"
        "    print('given', x)\n"
        "    if x == 'exit':\n"
        "        print('last words', file=sys.stderr)\n"
        "        os._exit(3)\n"
        "    return os.environ[x]\n"
    )
    sys.path.append(folder)
    layers = [pa.Layer(importlib.import_module("beside").fn, jit=False)]
    launcher = pa.Ray(env={"COLOUR": "red"})
    async with pa.Pipeline(layers, stages=1, restarts=1, launcher=launcher) as pipe:
        first = pipe.workers[0].pid
        psutil.Process(first).parent().kill()  # its actor
        await eventually(lambda: not is_running(first))
        values = await asyncio.gather(*map(pipe, ("COLOUR", "JAX_PLATFORMS", "NPROC")))
        assert values == ["red", "cpu", "1"]
        with pytest.raises(pa.StageLost, match=r"(?s)exit code 3.*last words"):
            await pipe("exit")
    assert not ray.is_initialized()
    await eventually(lambda: not any(is_running(p) for p in psutil.pids() if p > os.getpid()))


@needs_ray
@pytest.mark.privileged
def test_without_a_cluster_it_starts_one_replaces_a_lost_actor_and_ends_it(ray_folder):
    assert "[rank 0] given COLOUR" in isolation.run(on_a_cluster_of_its_own, ray_folder)


@pytest.mark.full
async def test_ray_is_imported_only_at_start_and_its_absence_names_the_extra():
    program = (
        "import asyncio, sys, pipeactor as pa\n"
        "launcher = pa.Ray(); assert 'ray' not in sys.modules\n"
        "sys.modules['ray'] = None; asyncio.run(pa.spawn(print, pa.Topology(), launcher))"
    )
    with python("-c", program) as process:
        assert "pip install 'pipeactor[ray]'" in (await finished(process))[2]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"resources": 2}, TypeError, "resources must be a dict"),
        ({"resources": {"CPU": "1"}}, TypeError, "names to numbers"),
        ({"resources": {"CPU": -1}}, ValueError, "at least 0"),
        ({"resources": {"CPU": float("nan")}}, ValueError, "finite"),
        ({"resources": {"CPU": 0}}, ValueError, "reserve something"),
        ({"resources": {"GPU": 1.5}}, ValueError, "whole"),
        ({"platform": "cuda"}, ValueError, "platform must be"),
        ({"env": {"A": 1}}, TypeError, "str to str"),
        ({"num_slices": 0}, ValueError, "num_slices"),
        ({"num_slices": 2, "platform": "gpu"}, ValueError, "TPU slices"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        pa.Ray(**options)


def test_env_cannot_move_a_rank_off_the_gpus_that_it_reserves(caplog):
    env = {"CUDA_VISIBLE_DEVICES": "3", "COLOUR": "red"}
    assert pa.Ray(env=env)._ranks_env({"CPU": 1}) == env
    assert not caplog.text
    assert pa.Ray(env=env)._ranks_env({"GPU": 1}) == {"COLOUR": "red"}
    assert "CUDA_VISIBLE_DEVICES, which is ignored" in caplog.text


def test_stages_must_be_given():
    with pytest.raises(ValueError, match="Ray needs stages="):
        pa.Pipeline(IDENTITY, launcher=pa.Ray())


async def test_options_that_do_not_suit_the_topology(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # were a check missing, Ray must not start here
    with pytest.raises(ValueError, match="num_slices=2 must divide shards=3"):
        await pa.spawn(print, pa.Topology(shards=3), pa.Ray(num_slices=2))
    with pytest.raises(ValueError, match="devices=2, but resources has only 1 GPU"):
        await pa.spawn(print, pa.Topology(), pa.Ray({"GPU": 1}), devices=2)
    with pytest.raises(ValueError, match="shards cannot share a GPU"):
        await pa.spawn(print, pa.Topology(shards=2), pa.Ray({"GPU": 0.5}))


@pytest.mark.parametrize(
    ("launcher", "demand"),
    [
        (pa.Ray(), {"CPU": 1}),
        (pa.Ray(platform="gpu"), {"CPU": 1, "GPU": 4}),
        (pa.Ray({"CPU": 8, "GPU": 0}), {"CPU": 8}),
        (pa.Ray({"TPU": 4}), {"TPU": 4}),
        (pa.Ray(num_slices=2), {"CPU": 1, "TPU": 4}),
    ],
)
def test_what_a_rank_of_four_devices_reserves(launcher, demand):
    assert launcher._demand(4) == demand


@pytest.mark.parametrize(
    ("kind", "total", "reserved"),
    [
        ("V3", 4, [1, 1, 2, 4]),
        ("V7X", 4, [1, 1, 2, 4]),
        ("V7X", 8, [2, 2, 4, 8]),
        ("V6E", 8, [1, 2, 4, 8]),
    ],
)
def test_a_rank_reserves_the_whole_chips_that_have_its_devices(kind, total, reserved):
    nodes = [{"CPU": 8}, {"TPU": total, f"accelerator_type:TPU-{kind}": 1}]
    assert [pa.Ray(platform="tpu")._demand(n, nodes)["TPU"] for n in (1, 2, 4, 8)] == reserved
    assert pa.Ray({"TPU": reserved[-1]})._demand(8)["TPU"] == reserved[-1]
    with pytest.raises(ValueError, match=f"only {reserved[2]} TPU of {reserved[3]}"):
        pa.Ray({"TPU": reserved[2]})._demand(8, nodes)


def test_rays_ids_become_whole_chips():
    assert tpu.Host("v3", 4).own_chips(["3", "2"], 4) == ("2", "3")
    assert tpu.Host("7x", 4).own_chips(["4", "5", "6", "7"], 8) == ("2", "3")
    assert tpu.Host("7x", 4).own_chips(["2", "3"], 4, per_chip=2) == ("1",)
    with pytest.raises(ValueError, match="part of a TPU chip"):
        tpu.Host("7x", 4).own_chips(["1", "2"], 8)


@pytest.mark.parametrize(
    ("gpus", "together"), [([8], 4), ([4, 4], 4), ([6, 2], 2), ([2] * 4, 2), ([3, 3, 2], 1)]
)
def test_as_many_shards_share_a_node_as_fit(gpus, together):
    nodes, topology = [{"GPU": count} for count in gpus], pa.Topology(stages=2, shards=4)
    assert bundles.ranks_per_bundle(nodes, {"GPU": 1}, topology) == together


def test_resources_count_by_node_and_fractions_add_up():
    bundles.check_possible([{"CPU": 0.3}], {"CPU": 0.1}, 3)
    assert bundles.room({"GPU": 2}, {"GPU": 0.6}) == 2  # a fraction is of one GPU
    with pytest.raises(ValueError, match="1 CPU and 1 GPU each, but only 0 fit"):
        bundles.check_possible([{"CPU": 8}, {"GPU": 8}], {"CPU": 1, "GPU": 1}, 1)
