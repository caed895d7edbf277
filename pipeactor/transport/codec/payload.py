"""Serializes a pytree for sending.

A leaf travels in one of three ways: tiny ones inside the header, larger ones as further ZeroMQ
frames, and bulk between ranks as arrays on the sender's transfer server. Between a caller and the
ranks on its host, a block of shared memory may stand in for the frames. On an accelerator every
JAX array is bulk, and no NumPy array is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import zmq

from pipeactor.core import pickling, trees
from pipeactor.core.sharding import is_host, stays_on_device
from pipeactor.core.trees import Flat, nbytes, raw_bytes
from pipeactor.transport.codec.mesh import StageMesh
from pipeactor.transport.codec.shared_memory import Block

BULK_BYTES = 256 << 10
"""Larger leaves are pulled. Up to here a ZeroMQ frame is the faster way."""
EMBEDDED_LEAF_BYTES = 32 << 10
"""Up to here a leaf travels inside the header."""
MAX_FRAME_BYTES = 32 << 20
MAX_STRUCTURE_BYTES = 16 << 20
_LARGEST_SPEC_BYTES = 1 << 10  # apart from what is embedded
_ALIGNMENT = 64
_EMBEDDED_TOTAL_BYTES = 1 << 20

# What a leaf is.
_VALUE, _TEXT, _BYTES, _PICKLE, _NUMPY, _NUMPY_SCALAR, _JAX, _WEAK_JAX, _KEY = range(9)
_ON_MESH = 9  # made of the specs before it
# Where its bytes are, unless they are embedded or given as a count of frames.
_PULLED_ARRAY, _PULLED_BYTES, _IN_BLOCK = -1, -2, -3


@dataclass(slots=True)
class Payload:
    """A packed tree. It owns its bytes, unless they were borrowed, so the tree may change.

    If its bulk could not be received, `error` says why, and unpacking raises it.
    """

    skeleton: bytes
    specs: list[Any]
    frames: list[Any] = field(default_factory=list)
    bulk: list[jax.Array] = field(default_factory=list)
    inline_bytes: int = 0
    block: Block | None = None
    error: Exception | None = None

    @property
    def nbytes(self) -> int:
        return self.inline_bytes + sum(map(nbytes, self.bulk))


def pack(
    flat: Flat,
    device: Any = None,
    *,
    borrow: bool = False,
    block: Block | None = None,
    mesh: StageMesh | None = None,
) -> Payload:
    """Pack a tree. With a `device`, its bulk is put there to be pulled.

    `borrow` promises that no leaf changes or is donated before the receiver has it. Of an array on
    `mesh`, only this rank's parts are packed.
    """
    packer = _Packer(Payload(flat.skeleton, [], block=block), device, borrow, mesh)
    for index, leaf in enumerate(flat.leaves):
        try:
            packer.payload.specs.append(packer.spec(leaf))
        except UnsendableError as error:
            place = trees.paths(flat)[index] or "the tree's root"
            message = f"the leaf at {place} cannot be sent: {error}"
            raise UnsendableError(message) from error.__cause__
    if len(flat.skeleton) + _LARGEST_SPEC_BYTES * len(flat.leaves) > MAX_STRUCTURE_BYTES // 2:
        _check_structure(packer.payload)
    return packer.payload


def _check_structure(payload: Payload) -> None:
    """It is checked here so that sending cannot fail, which would leave a peer waiting."""
    if (size := len(msgpack.packb((payload.skeleton, payload.specs)))) > MAX_STRUCTURE_BYTES:
        raise ValueError(
            f"the tree's structure needs a header of {size} bytes; the limit is "
            f"{MAX_STRUCTURE_BYTES}. Keep large data in leaves, not in keys or static fields"
        )


def unpack(
    payload: Payload, device: Any = None, *, for_jit: bool = False, mesh: StageMesh | None = None
) -> Flat:
    """Rebuild the leaves. JAX arrays go to `device`, or become NumPy arrays without one.

    `for_jit` leaves small ones in NumPy, which a compiled program takes sooner than `device_put`.
    """
    if payload.error is not None:
        raise payload.error
    frames, bulk = iter(payload.frames), iter(payload.bulk)
    leaves: list[Any] = []
    for kind, where, *detail in payload.specs:
        if kind == _VALUE:
            leaves.append(where)
            continue
        if kind == _ON_MESH:
            assert mesh is not None
            leaves[-where:] = [mesh.assemble(detail[0], detail[1], detail[2], leaves[-where:])]
            continue
        data: Any
        if type(where) is bytes:
            data = bytearray(where)
            if for_jit and kind in (_JAX, _NUMPY):  # most leaves of small microbatches
                leaves.append(np.ndarray(detail[1], _dtype(detail[0]), data))
                continue
        elif where == _PULLED_ARRAY:
            data = next(bulk)
        elif where == _PULLED_BYTES:
            data = np.asarray(next(bulk))
        elif where == _IN_BLOCK:
            assert payload.block is not None
            data = _next_in(payload.block, math.prod(detail[1]) * _dtype(detail[0]).itemsize)
            # The block is lent for this request only, and a program's results never refer to it.
            data = data if for_jit else _aligned_copy(data)
        elif where == 1:
            data = next(frames).buffer
        else:
            joiner = b"" if kind == _BYTES else bytearray()
            data = joiner.join(next(frames).buffer for _ in range(where))
        leaves.append(_leaf(kind, data, detail, device, for_jit))
    return Flat(payload.skeleton, leaves)


def pack_tree(tree: Any, device: Any = None, *, borrow: bool = False) -> Payload:
    return pack(trees.flatten(tree), device, borrow=borrow)


def unpack_tree(payload: Payload, device: Any = None, *, for_jit: bool = False) -> Any:
    return trees.unflatten(unpack(payload, device, for_jit=for_jit))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that a CPU device shares instead of copying it."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _next_in(block: Block, size: int) -> np.ndarray:
    start = block.used
    block.used += size + -size % _ALIGNMENT
    return block.memory[start : start + size]


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def to_device(array: np.ndarray, device: Any) -> jax.Array:
    """`device_put` that never narrows a 64-bit dtype."""
    if array.dtype.itemsize < 8:
        return jax.device_put(array, device)
    with jax.enable_x64(True):
        return jax.device_put(array, device)


class UnsendableError(TypeError):
    """A leaf cannot go to another process."""


@dataclass(slots=True)
class _Packer:
    payload: Payload
    device: Any
    borrow: bool
    mesh: StageMesh | None

    def spec(self, leaf: Any) -> Sequence[Any]:
        cls = type(leaf)
        if cls is np.ndarray or cls is np.memmap:
            return self._numpy(leaf, _NUMPY)
        if cls is bool or cls is float or (cls is int and -(2**63) <= leaf < 2**64):
            return _VALUE, leaf
        if isinstance(leaf, jax.Array):
            return self._jax(leaf) if self.mesh is None else self._on_mesh(leaf, self.mesh)
        if cls is str:
            return _TEXT, self._inline(leaf.encode(errors="surrogatepass"))
        if cls is bytes:
            return _BYTES, self._inline(leaf)
        if isinstance(leaf, np.generic):
            return self._numpy(leaf, _NUMPY_SCALAR)
        return self._pickle(leaf)

    def _pickle(self, leaf: Any) -> Sequence[Any]:
        try:
            return _PICKLE, self._inline(pickling.dumps(leaf))
        except Exception as error:
            raise UnsendableError(f"a {type(leaf).__name__} cannot be pickled: {error}") from error

    def _numpy(self, leaf: Any, kind: int) -> Sequence[Any]:
        name = _dtype_name(leaf.dtype)
        if name is None:
            objects = leaf.dtype.kind != "T" and leaf.dtype.hasobject
            if objects and not all(isinstance(item, (str, bytes)) for item in leaf.flat):
                raise UnsendableError("it is an object array; use a list or a numeric dtype")
            return self._pickle(leaf)
        return kind, self._host_array(leaf), name, leaf.shape

    def _on_mesh(self, leaf: jax.Array, mesh: StageMesh) -> Sequence[Any]:
        plain = _dtype_name(leaf.dtype) and not (leaf.weak_type or leaf.is_deleted())
        if not plain or (found := mesh.divide(leaf, nbytes(leaf) > BULK_BYTES)) is None:
            return self._jax(leaf)
        for device, part in found.parts.items():
            where = self._bulk(part, device) if self._pulls(leaf) else self._inline(raw_bytes(part))
            self.payload.specs.append((_JAX, where, _dtype_name(leaf.dtype), part.shape))
        return _ON_MESH, len(found.parts), found.spec, found.replicated, leaf.shape

    def _pulls(self, leaf: jax.Array) -> bool:
        if self.device is None or _is_packed(leaf.dtype):
            return False
        return nbytes(leaf) > (0 if stays_on_device(self.device) else BULK_BYTES)

    def _jax(self, leaf: jax.Array) -> Sequence[Any]:
        if self.borrow and not (self.device and stays_on_device(self.device)):
            # A program's result, as a rule, so the checks below would be wasted.
            shape = leaf.shape
            if (name := _name_if_small(shape, leaf.dtype)) and not leaf.weak_type:
                return _JAX, self._host_array(np.asarray(leaf)), name, shape
        if isinstance(leaf, jax.core.Tracer):
            raise UnsendableError("it is a tracer; send arrays from outside jit, grad and vmap")
        if leaf.is_deleted():
            raise UnsendableError("it has been deleted or donated")
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise UnsendableError("it is sharded over several processes; replicate it first")
        name = _dtype_name(leaf.dtype)
        if name is None:
            _, *rest = self._jax(jax.random.key_data(leaf))
            return _KEY, *rest, pickling.dumps(jax.random.key_impl(leaf))
        kind = _WEAK_JAX if leaf.weak_type else _JAX
        if not self._pulls(leaf):
            return kind, self._host_array(np.asarray(leaf)), name, leaf.shape
        return kind, self._bulk(leaf, self.device), name, leaf.shape

    def _bulk(self, leaf: jax.Array, device: Any) -> int:
        # The server matches shards by position, so only whole arrays on one device are offered.
        if len(leaf.sharding.device_set) > 1 and leaf.is_fully_replicated:
            leaf = leaf.addressable_data(0)
        if leaf.sharding.device_set != {device}:
            leaf = jax.device_put(leaf, device)
        if not self.borrow and is_host(device):
            leaf = to_device(_aligned_copy(np.asarray(leaf)), device)  # jnp.copy would compile
        elif not self.borrow:
            with jax.enable_x64(True):
                leaf = jnp.copy(leaf)
        self.payload.bulk.append(leaf.block_until_ready())
        return _PULLED_ARRAY

    def _host_array(self, array: np.ndarray) -> bytes | int:
        if array.nbytes <= EMBEDDED_LEAF_BYTES:
            return self._inline(array.tobytes())
        block = self.payload.block
        fits = block and array.nbytes <= len(block.memory) - block.used
        if block and fits and trees.is_numeric(array):
            _next_in(block, array.nbytes).view(array.dtype).reshape(array.shape)[...] = array
            return _IN_BLOCK
        if self.device is None or array.nbytes <= BULK_BYTES or not is_host(self.device):
            return self._inline(raw_bytes(array))
        usable = array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0
        if not (self.borrow and usable):
            array = _aligned_copy(array)
        self.payload.bulk.append(jax.device_put(raw_bytes(array), self.device).block_until_ready())
        return _PULLED_BYTES

    def _inline(self, data: Any) -> bytes | int:
        payload, size = self.payload, len(data)
        payload.inline_bytes += size
        if size <= EMBEDDED_LEAF_BYTES and payload.inline_bytes <= _EMBEDDED_TOTAL_BYTES:
            return bytes(data)
        view, starts = memoryview(data), range(0, size, MAX_FRAME_BYTES)
        payload.frames += [zmq.Frame(view[i : i + MAX_FRAME_BYTES], copy=True) for i in starts]
        return len(starts)


def _leaf(kind: int, data: Any, detail: Sequence[Any], device: Any, for_jit: bool) -> Any:
    if kind == _TEXT:
        return str(data, "utf-8", "surrogatepass")
    if kind == _BYTES:
        return bytes(data)
    if kind == _PICKLE:
        return pickling.loads(data)
    array: Any = data
    if not isinstance(data, jax.Array):
        array = np.frombuffer(data, _dtype(detail[0])).reshape(detail[1])
        if kind == _NUMPY_SCALAR:
            return array[()]
        if for_jit and kind in (_NUMPY, _JAX):
            return array
        if kind == _NUMPY or (device is None and kind != _KEY):
            return array if array.flags.writeable and array.flags.aligned else array.copy()
        array = to_device(array, device or jax.local_devices(backend="cpu")[0])
    if kind == _KEY:
        return jax.random.wrap_key_data(array, impl=pickling.loads(detail[2]))
    return trees.with_weak_type(array) if kind == _WEAK_JAX else array


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: Any) -> str | None:
    """A name that gives the dtype back, if it has one and its items are plain bytes."""
    if not isinstance(dtype, np.dtype) or dtype.hasobject or dtype.fields or not dtype.itemsize:
        return None
    return dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str


_dtype = functools.lru_cache(maxsize=256)(np.dtype)


@functools.lru_cache(maxsize=256)
def _name_if_small(shape: tuple[int, ...], dtype: Any) -> str | None:
    """The dtype's name, if such an array simply goes inline."""
    name = _dtype_name(dtype)
    return name if name and math.prod(shape) * dtype.itemsize <= BULK_BYTES else None


@functools.cache
def _is_packed(dtype: np.dtype) -> bool:
    """Whether a device keeps several items in a byte."""
    return dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8
