"""Whole leaves that several processes write and read, each its own range."""

import itertools
import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore

import pipeactor as pa
from pipeactor.checkpoint.format import locations, manifest, zarr

NAME = "params['a/b']"
VALUES = np.random.default_rng(0).normal(size=(3, 10, 5)).astype(np.float32)


def slices(axis, *bounds):
    return [zarr.LeafRange(axis, *pair, bounds) for pair in itertools.pairwise(bounds)]


def take(array, part):
    return array[(*[slice(None)] * part.axis, slice(part.start, part.stop))] if part else array


def store(folder, array, parts):
    """The last slice comes first, as any may."""
    shares = [zarr.write(folder, [zarr.NamedArray(NAME, take(array, p), p)]) for p in parts[::-1]]
    assert sum(len(share["files"]) for share in shares) == len(locations.within(folder))
    merged = manifest.merge(shares)
    return merged["leaves"][NAME], merged["files"]


def read(folder, leaf, files, part):
    return zarr.read(folder, files, [(leaf, part)])[0]


@pytest.mark.parametrize("largest", [1 << 25, 100, 8])
def test_any_range_is_read_from_any_other(tmp_path, monkeypatch, largest):
    monkeypatch.setattr(zarr, "LARGEST_FILE", largest)
    cuts = [[None], slices(1, 0, 3, 10), slices(1, 0, 5, 10), slices(0, 0, 2, 3)]
    for number, written in enumerate(cuts):
        folder = tmp_path / str(number)
        leaf, sealed = store(folder, VALUES, written)
        assert leaf["shape"] == [3, 10, 5]
        assert all(size <= largest for name, (size, _) in sealed.items() if "/c" in name)
        for part in itertools.chain(*cuts):
            np.testing.assert_array_equal(read(folder, leaf, sealed, part), take(VALUES, part))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4", "bool", "complex64"])
def test_dtypes_keep_their_bits(tmp_path, dtype):
    array = np.array([[0, -0.0], [0, 0], [1, 3]]).astype(jnp.dtype(dtype))
    leaf, sealed = store(tmp_path, array, slices(0, 0, 1, 3))
    for part in [None, *slices(1, 0, 1, 2)]:
        stored, expected = read(tmp_path, leaf, sealed, part), take(array, part)
        assert (stored.dtype, stored.shape) == (expected.dtype, expected.shape)
        assert stored.tobytes() == expected.tobytes()


def test_keys_scalars_and_empty_leaves(tmp_path):
    keys = jax.random.split(jax.random.key(0), 3)
    leaf, sealed = store(tmp_path / "keys", keys, slices(0, 0, 1, 3))
    assert (read(tmp_path / "keys", leaf, sealed, None) == keys).all()
    for number, array in enumerate([np.float32(2), np.ones((0, 2)), jnp.int4(3), np.str_("")]):
        folder = tmp_path / str(number)
        stored = read(folder, *store(folder, array, [None]), None)
        np.testing.assert_array_equal(stored, np.asarray(array), strict=True)
    swapped = np.array([1, 2], ">i4")
    assert read(tmp_path / "big", *store(tmp_path / "big", swapped, [None]), None).tolist() == [
        1,
        2,
    ]


def test_a_reader_touches_only_its_own_files_and_checks_them(tmp_path):
    ours, theirs = parts = slices(1, 0, 5, 10)
    leaf, sealed = store(tmp_path, VALUES, parts)
    path = tmp_path / leaf["folder"] / "c.0.1.0"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(pa.CheckpointError, match=r"c\.0\.1\.0 is damaged"):
        read(tmp_path, leaf, sealed, theirs)
    path.unlink()
    with pytest.raises(pa.CheckpointError, match=r"cannot read .*c\.0\.1\.0"):
        read(tmp_path, leaf, sealed, theirs)
    np.testing.assert_array_equal(read(tmp_path, leaf, sealed, ours), VALUES[:, :5])


@pytest.mark.parametrize("as_in_format_2", [False, True])
def test_a_leaf_of_a_real_models_size_is_read_whole_and_in_part(tmp_path, as_in_format_2):
    array = np.arange(3072 * 576, dtype=np.float32).reshape(3072, 576)
    leaf, files = store(tmp_path, array, [None])
    if as_in_format_2:  # TensorStore chose the codecs, and so divided a large file into shards
        metadata = json.loads((path := tmp_path / leaf["folder"] / "zarr.json").read_text())
        del metadata["codecs"]
        spec = {"driver": "zarr3", "kvstore": f"file://{path.parent}", "metadata": metadata}
        tensorstore.open(spec, create=True, delete_existing=True).result().write(array).result()
        assert "sharding" in path.read_text()
        contents = {name: (tmp_path / name).read_bytes() for name in files}
        files = {name: [len(data), f"{zlib.crc32(data):08x}"] for name, data in contents.items()}
    assert np.array_equal(read(tmp_path, leaf, files, None), array)
    part = zarr.LeafRange(0, 2000, 3072, [0, 2000, 3072])
    assert np.array_equal(read(tmp_path, leaf, files, part), array[2000:])
