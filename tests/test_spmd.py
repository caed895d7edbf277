import contextlib
import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pipeactor import spmd

ROWS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
COLLECTIVES = [
    (spmd.psum, ROWS.sum(axis=0)),
    (spmd.pmean, ROWS.mean(axis=0)),
    (spmd.pmin, ROWS.min(axis=0)),
    (spmd.pmax, ROWS.max(axis=0)),
    (spmd.all_gather, ROWS),
    (lambda x, axis_name: spmd.all_gather(x, axis_name, tiled=True), ROWS.ravel()),
]


def shard_map(fn, axis_name):
    """Map over axis 0 as `vmap` and `pmap` do."""
    mesh = Mesh(np.array(jax.devices()), (axis_name,))
    specs = P(axis_name)
    return jax.jit(jax.shard_map(jax.vmap(fn), mesh=mesh, in_specs=specs, out_specs=specs))


def placement(array):
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return [shard.device for shard in shards]


@pytest.mark.quick
@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap, shard_map])
def test_collectives_equal_numpy(transform):
    def run(row):
        return [collective({"row": row}, "i") for collective, _ in COLLECTIVES]

    for result, (_, expected) in zip(transform(run, axis_name="i")(ROWS), COLLECTIVES, strict=True):
        np.testing.assert_allclose(result["row"], np.stack([expected] * 4), rtol=1e-5)


def test_without_an_axis_collectives_are_the_identity():
    tree = {"row": ROWS, "name": "x"}
    assert all(collective(tree, None) is tree for collective, _ in COLLECTIVES)


@pytest.mark.quick
@pytest.mark.parametrize("chosen", [[2], [3, 0, 1], [0, 1, 2, 3]])
@pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")]
)
def test_each_device_gets_its_own_key(make_key, chosen):
    devices = [jax.devices()[index] for index in chosen]
    keys = spmd.split_key_to_devices(make_key(7), devices)
    expected = jax.random.split(make_key(7), len(devices))
    assert (keys.dtype, keys.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(jax.random.key_data(keys), jax.random.key_data(expected))
    assert placement(keys) == devices


@pytest.mark.quick
@pytest.mark.parametrize("transform", [jax.pmap, shard_map])
def test_keys_and_ranks_feed_a_mapped_function(transform):
    keys = spmd.split_key_to_devices(jax.random.key(0), jax.devices())
    mapped = transform(lambda key, rank: jax.random.uniform(key) + rank, axis_name="i")
    draws = jax.vmap(jax.random.uniform)(jax.random.split(jax.random.key(0), 4))
    np.testing.assert_allclose(mapped(keys, spmd.global_ranks()), draws + np.arange(4))


@pytest.mark.quick
def test_keys_and_ranks_on_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2, 2), ("i", "j"), (jax.sharding.AxisType.Explicit,) * 2)
    draws = jax.vmap(jax.random.uniform)(jax.random.split(jax.random.key(0), 4))
    add = jax.vmap(lambda key, rank: jax.random.uniform(key) + rank)
    with jax.set_mesh(mesh):
        mapped = jax.jit(jax.shard_map(add, in_specs=P(("i", "j")), out_specs=P(("i", "j"))))
        keys = spmd.split_key_to_devices(jax.random.key(0), mesh)
        result = mapped(keys, spmd.global_ranks(mesh=mesh))
    np.testing.assert_allclose(result, draws + np.arange(4))


def test_bad_devices_are_named():
    key, device = jax.random.key(0), jax.devices()[0]
    for devices in ([], [device, device]):
        with pytest.raises(ValueError, match="devices must hold at least one device, and none"):
            spmd.split_key_to_devices(key, devices)
    for devices in (2, device, [0, 1]):
        with pytest.raises(TypeError, match="devices must be a sequence of JAX devices"):
            spmd.split_key_to_devices(key, devices)


def test_a_lone_process():
    assert (spmd.is_distributed(), spmd.process_id()) == (False, 0)
    assert spmd.global_ranks().tolist() == [0, 1, 2, 3]
    assert placement(spmd.global_ranks()) == jax.local_devices()


MEMBER = """
import json, sys
import jax
from pipeactor import spmd

# Gloo would listen on the host's own address, and nothing here needs a collective.
jax.config.update("jax_cpu_collectives_implementation", None)
before = [spmd.is_distributed(), spmd.process_id()]
# Both calls raise if the lines above started a backend.
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
    cluster_detection_method="deactivate", initialization_timeout=60,
)
keys = spmd.split_key_to_devices(jax.random.key(7), jax.devices())
print(json.dumps({
    "before": before,
    "after": [spmd.is_distributed(), spmd.process_id()],
    "ranks": spmd.global_ranks().tolist(),
    "keys": [jax.random.key_data(shard.data)[0].tolist() for shard in keys.addressable_shards],
}))
"""


@pytest.mark.full
def test_a_world_of_two_processes(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with contextlib.ExitStack() as stack:
        # JAX cannot report a port that it chose. It binds with SO_REUSEPORT, so hold one for it.
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        members = []
        for index in "01":
            arguments = [sys.executable, "-c", MEMBER, address, index]
            members.append(stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE)))
            stack.callback(members[-1].kill)
        outputs = [member.communicate(timeout=120)[0] for member in members]
    assert [member.returncode for member in members] == [0, 0]
    keys = jax.random.key_data(jax.random.split(jax.random.key(7), 4)).tolist()
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == [
        {"before": [False, 0], "after": [True, 0], "ranks": [0, 1], "keys": keys[:2]},
        {"before": [False, 0], "after": [True, 1], "ranks": [2, 3], "keys": keys[2:]},
    ]
