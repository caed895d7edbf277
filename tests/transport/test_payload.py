import collections
import threading

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pipeactor.core import trees
from pipeactor.transport.codec import payload, wire
from pipeactor.transport.records import Data

pytestmark = pytest.mark.quick

Pair = collections.namedtuple("Pair", "left right")
AUTH_TAG = b"0123456789abcdef"
CODEC = wire.Codec((), AUTH_TAG)


def round_trip(tree, device=None):
    packed = payload.pack_tree(tree, device)
    header, *frames = CODEC.encode(wire.Message(0, 0, Data(0, 0), packed))
    received = CODEC.decode(memoryview(header), frames).payload
    received.bulk = packed.bulk
    return payload.unpack_tree(received, device)


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert_identical(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(theirs, (np.ndarray, np.generic, jax.Array)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
    else:
        assert repr(ours) == repr(theirs)


plain = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
leaves = (
    plain
    | st.floats()
    | st.complex_numbers()
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
)
any_tree = st.recursive(
    leaves,
    lambda child: (
        st.lists(child, max_size=3)
        | st.tuples(child, child)
        | st.builds(Pair, child, child)
        | st.dictionaries(plain | st.tuples(plain), child, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(any_tree)
def test_any_tree_comes_back_the_same(tree):
    assert_identical(round_trip(tree), tree)


@pytest.mark.parametrize("count", [3, 20_000, 300_000])
@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, "c8"]
)
def test_every_dtype_at_every_way_of_travelling(dtype, count):
    array = (np.arange(count) % 5).astype(dtype)
    tree = [array, jnp.asarray(array)]
    assert_identical(round_trip(tree, jax.devices()[0]), tree)


def test_only_large_leaves_are_bulk_and_64_bits_survive_the_device():
    large = np.random.default_rng(0).normal(size=100_000)
    tree = {"large": large, "small": large[:10], "empty": jnp.zeros((0, 10**6))}
    packed = payload.pack_tree(tree, jax.devices()[0])
    assert [array.nbytes for array in packed.bulk] == [large.nbytes]
    assert_identical(round_trip(tree, jax.devices()[0]), tree)


def test_a_leaf_larger_than_a_frame_is_split():
    array = np.arange(payload.MAX_FRAME_BYTES // 4 + 5, dtype=np.int32)
    assert len(payload.pack_tree(array).frames) == 2
    assert_identical(round_trip(array), array)


def test_an_array_sharded_over_devices_is_offered_whole():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    array = np.arange(400 * 400, dtype=np.float32).reshape(400, 400)
    sharded = jax.device_put(array, jax.NamedSharding(mesh, jax.P(None, "x")))
    (offered,) = payload.pack_tree(sharded, jax.devices()[1]).bulk
    assert offered.devices() == {jax.devices()[1]}
    np.testing.assert_array_equal(offered, array)


@pytest.mark.parametrize("offset", range(0, 64, 16))
def test_an_offer_does_not_alias_the_senders_memory(offset):
    array = np.ones((1 << 20) + 64, np.uint8)[offset:]
    (offered,) = payload.pack_tree(array, jax.devices()[0]).bulk
    array[:] = 0
    assert np.asarray(offered).all()


def test_what_cannot_be_sent_is_named_with_its_place():
    deleted = jnp.ones(3)
    deleted.delete()
    for leaf, words in [
        (np.array([1, None]), "object array"),
        (threading.Lock(), "cannot be pickled"),
        (deleted, "deleted"),
    ]:
        with pytest.raises(TypeError, match=rf"\['a'\]\[1\].*{words}"):
            payload.pack_tree({"a": [0, leaf]})


def test_the_limits_on_depth_leaves_and_header():
    deep = 1
    for _ in range(trees.MAX_DEPTH):
        deep = [deep]
    assert round_trip(deep) == deep
    endless = []
    endless.append(endless)
    for tree in ([deep], endless):
        with pytest.raises(ValueError, match="128 levels"):
            round_trip(tree)
    with pytest.raises(ValueError, match="leaves; the limit"):
        round_trip([0] * (trees.MAX_LEAVES + 1))
    with pytest.raises(ValueError, match="header"):
        round_trip({"k" * payload.MAX_STRUCTURE_BYTES: 0})
    assert (
        round_trip("k" * payload.MAX_STRUCTURE_BYTES * 2) == "k" * payload.MAX_STRUCTURE_BYTES * 2
    )


@given(st.binary())
def test_a_damaged_header_is_refused_cleanly(data):
    with pytest.raises(wire.MalformedError):
        CODEC.decode(memoryview(AUTH_TAG + data), [])


def test_on_an_accelerator_all_jax_arrays_are_pulled_and_no_numpy_array_is(monkeypatch):
    monkeypatch.setenv("PIPEACTOR_STAY_ON_DEVICE", "1")
    tree = [np.ones(1 << 20), jnp.ones(3), jnp.zeros(0), jnp.array(True)]
    with jax.transfer_guard("disallow_explicit"):
        packed = payload.pack_tree(tree, jax.devices()[0], borrow=True)
    assert [array.shape for array in packed.bulk] == [(3,), ()]
    assert_identical(round_trip(tree, jax.devices()[0]), tree)
