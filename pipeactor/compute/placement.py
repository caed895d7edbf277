"""A rank's devices and mesh, and the shardings of its arrays."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from pipeactor.compute.compiler import Compilation, Compiler, Tuning, usable_cores, xla_options
from pipeactor.compute.memory import Ceiling
from pipeactor.core import trees
from pipeactor.core.sharding import MODEL_AXIS, Spec, partition_spec, spec_of, this_stage


class Placement:
    """The devices and the mesh on which a rank places arrays and compiles programs.

    `devices` are those of a whole stage replica, in the same order in each of its processes.
    `axes` has the size of each axis of the mesh. With it, even one device is put on a mesh.
    """

    def __init__(self, devices: Sequence[Any], axes: Mapping[str, int] | None = None) -> None:
        self.axes = dict(axes or {MODEL_AXIS: len(devices)})
        self.mesh = self._mesh_of(devices)
        self.size = len(devices)
        self.device = next(d for d in devices if d.process_index == jax.process_index())
        self.uses_mesh = axes is not None or self.size > 1
        self.replicated = self.sharding(None)
        is_local = all(each.process_index == self.device.process_index for each in devices)
        # Processes may tune a program together, so they must come to their programs in one order.
        self.compiler = Compiler(usable_cores() if is_local else 1)
        self.before_launch: Callable[[], Any] = lambda: None
        """Called before a program that the replica's other processes must launch, too."""
        self.ceiling = Ceiling()

    def _mesh_of(self, devices: Sequence[Any]) -> Any:
        grid = np.array(devices).reshape(tuple(self.axes.values()))
        return Mesh(grid, tuple(self.axes), axis_types=(AxisType.Auto,) * len(self.axes))

    def sharding(self, spec: PartitionSpec | None) -> Sharding:
        if not self.uses_mesh:
            return jax.sharding.make_single_device_sharding(self.device)
        return NamedSharding(self.mesh, PartitionSpec() if spec is None else spec)

    def laid_out(self, spec: Spec) -> Sharding:
        return self.sharding(partition_spec(spec))

    def specs(self, arrays: Sequence[Any]) -> tuple[Spec, ...]:
        """What a program that takes `arrays` depends on, besides their types."""
        if self.size == 1:
            return ()
        return tuple(spec_of(self.abstract(array).sharding) for array in arrays)

    def free_layouts(self, avals: Sequence[Any]) -> list[Sharding | None]:
        """For what leaves a chunk: None wherever XLA may choose, since the wire will keep it."""
        return [None if self.size > 1 and _keeps_layout(a) else self.replicated for a in avals]

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """Lets traced code name the mesh's axes, as in `shard_map`."""
        return jax.set_mesh(self.mesh) if self.uses_mesh else contextlib.nullcontext()

    def put(self, array: Any, sharding: Sharding | None = None) -> jax.Array:
        """Place an array that every process holds whole. The result may share its memory."""
        sharding = sharding or self.replicated
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        indices = sharding.addressable_devices_indices_map(array.shape)
        whole = sharding.is_fully_replicated
        parts = [jax.device_put(array if whole else array[i], d) for d, i in indices.items()]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, parts)

    def copy(self, array: jax.Array) -> jax.Array:
        """The same array in memory of its own. Unlike `jnp.copy`, it compiles nothing on CPU."""
        return self.copies([array])[0]

    def copies(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """`copy`, which takes less than half as long for many arrays at once."""
        on_cpu = self.device.platform == "cpu"
        plain = [on_cpu and not (trees.is_key(array) or array.weak_type) for array in arrays]
        made = iter(_copies_on_cpu(list(itertools.compress(arrays, plain))))
        return [next(made) if p else jnp.copy(a) for a, p in zip(arrays, plain, strict=True)]

    def adopt(self, arrays: list[Any]) -> list[Any]:
        """A program's inputs, with those that are on another device or mesh moved here."""
        here = self.replicated
        return [
            self.put(a)
            if isinstance(a, jax.Array) and a.sharding != here and not self._is_ours(a.sharding)
            else a
            for a in arrays
        ]

    def move(self, array: Any, sharding: Sharding | None = None) -> jax.Array:
        """`put`, also of an array that is split over the mesh. Then every process must ask."""
        sharding = sharding or self.replicated
        if not isinstance(array, jax.Array) or array.sharding.num_devices == 1:
            return self.put(array, sharding)
        if array.sharding.is_equivalent_to(sharding, array.ndim):
            return array
        self.before_launch()
        return jax.jit(_identity, out_shardings=sharding)(array)

    def leaving(self, arrays: Iterable[Any]) -> Iterable[Any]:
        """A program's results, for another chunk: as they lie, if the wire can keep that."""
        if self.size == 1:
            return arrays
        return (
            a if _keeps_layout(a) and self._is_ours(a.sharding) else self.local(a) for a in arrays
        )

    def _is_ours(self, sharding: Any) -> bool:
        return isinstance(sharding, NamedSharding) and sharding.mesh == self.mesh

    def local(self, array: Any) -> Any:
        """The whole of `array` on this rank's device. If sharded, every process must ask."""
        if self.size == 1 or not isinstance(array, jax.Array):
            return array
        if not array.is_fully_replicated:
            array = self.move(array)
        return array.addressable_data(0)

    def each_local(self, arrays: Iterable[Any]) -> Iterable[Any]:
        """`local`, of only as many as are taken."""
        return arrays if self.size == 1 else map(self.local, arrays)

    def on_host(self, array: Any) -> Any:
        """`local`, but a sharded array ends up in host memory, and leaves no copy on a device."""
        if not isinstance(array, jax.Array) or array.is_fully_replicated or trees.is_key(array):
            return self.local(array)
        if not array.is_fully_addressable:
            return np.array(self.local(array))
        whole = np.empty(array.shape, array.dtype)
        for shard in array.addressable_shards:
            whole[shard.index] = shard.data
        return whole

    def compile(
        self, fn: Callable[..., Sequence[Any]], args: Sequence[Any], **options: Any
    ) -> jax.stages.Compiled:
        """`begin_compiling`, and wait."""
        return self.begin_compiling(fn, args, **options).result()

    def begin_compiling(
        self,
        fn: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        *,
        out_shardings: Sequence[Sharding | None] | None = None,
        donate: Sequence[int] = (),
        tuning: Tuning | None = None,
    ) -> Compilation:
        """Compile `fn(*arrays) -> list of arrays` for `args`: arrays, or shapes with shardings.

        Arguments without a sharding are replicated. XLA lays out outputs whose sharding is None.
        """
        shapes = [self.abstract(arg) for arg in args]
        # The search for a NaN's source needs the arguments.
        debugging = jax.debug_nans.value or jax.debug_infs.value
        options: dict[str, Any] = {"donate_argnums": () if debugging else tuple(donate)}
        if out_shardings is not None and self.uses_mesh:
            options["out_shardings"] = list(out_shardings)

        def run(*arrays: Any) -> list[Any]:
            return list(fn(*arrays))

        with self.tracing():
            traced = jax.jit(run, **options).trace(*shapes)
            # An argument must stay, to be donated and to tell programs apart. But JAX's caches
            # never let go of a program with `keep_unused`, so only those that need it get it.
            if _ignores_an_argument(traced):
                traced = jax.jit(run, keep_unused=True, **options).trace(*shapes)
            return self.compiler.begin(traced, xla_options(tuning, self.device.platform))

    def abstract(self, array: Any) -> jax.ShapeDtypeStruct:
        if not hasattr(array, "shape"):  # a Python number
            array = jax.typeof(array)
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, PartitionSpec):  # it comes from another stage's dry run
            sharding = self.sharding(sharding)
        elif not self._is_ours(sharding):
            sharding = self.replicated
        weak = getattr(array, "weak_type", False)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=weak)


class AbstractPlacement(Placement):
    """A stage's mesh without its devices, on which the caller traces. Nothing can be compiled."""

    def __init__(self, axes: Mapping[str, int] | None) -> None:
        super().__init__(jax.local_devices()[:1], axes)

    def _mesh_of(self, devices: Sequence[Any]) -> Any:
        return abstract_mesh(self.axes)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with on_abstract_mesh(self.axes if self.uses_mesh else None):
            yield

    def put(self, array: Any, sharding: Sharding | None = None) -> jax.Array:
        return jax.device_put(array, self.device)


def abstract_mesh(axes: Mapping[str, int]) -> jax.sharding.AbstractMesh:
    """It has the caller's kind of device, so that it equals a mesh that the script has made."""
    kind = Mesh(np.array(jax.local_devices()[:1]), (MODEL_AXIS,)).abstract_mesh.abstract_device
    sizes, types = tuple(axes.values()), (AxisType.Auto,) * len(axes)
    return jax.sharding.AbstractMesh(sizes, tuple(axes), types, abstract_device=kind)


@contextlib.contextmanager
def on_abstract_mesh(axes: Mapping[str, int] | None) -> Iterator[None]:
    """Lets the caller trace what names the axes of the stages' mesh, if they have one."""
    if axes is None:
        yield
        return
    outer, this_stage.mesh = getattr(this_stage, "mesh", None), abstract_mesh(axes)
    try:
        with jax.sharding.use_abstract_mesh(this_stage.mesh):
            yield
    finally:
        this_stage.mesh = outer


def _copies_on_cpu(arrays: list[jax.Array]) -> list[jax.Array]:
    """They are awaited, since an array may be a view of NumPy's memory."""
    if all(array.is_fully_addressable for array in arrays):
        return jax.block_until_ready(jax.device_put(arrays, may_alias=False))
    return [
        jax.make_array_from_single_device_arrays(
            array.shape, array.sharding, _copies_on_cpu([s.data for s in array.addressable_shards])
        )
        for array in arrays
    ]


def _ignores_an_argument(traced: jax.stages.Traced) -> bool:
    jaxpr: Any = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
    read = {id(var) for var in (*jaxpr.outvars, *(v for eqn in jaxpr.eqns for v in eqn.invars))}
    return any(id(var) not in read for var in jaxpr.invars)


def _keeps_layout(array: Any) -> bool:
    plain = not (trees.is_key(array) or array.weak_type)
    return plain and len(array.shape) > 0 and 0 not in array.shape


def _identity(array: jax.Array) -> jax.Array:
    return array
