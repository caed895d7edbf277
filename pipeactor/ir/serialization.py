"""Pickles a graph, so that another process can run it without the function that was traced.

JAX cannot pickle a jaxpr, and what `jax.export` makes can be neither sliced nor analysed. Only the
functions that a trace still holds are pickled as code: callbacks, custom derivatives and policies.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
import types
import weakref
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive

from pipeactor.core import compat, pickling, user_code
from pipeactor.ir.primitives import name_of

_CONTAINERS = (tuple, list, dict, set, frozenset, types.CellType)
_OURS = ("jax", "jaxlib", "pipeactor")


def dumps(value: Any, shared: list[Any] | None = None) -> bytes:
    """`value` may hold graphs. Raises TypeError, with the user's line, if one cannot be sent.

    For a reader in this process, the user's own objects are not copied, but put in `shared`.
    """
    with io.BytesIO() as file:
        pickler = _Pickler(file) if shared is None else _SharingPickler(file, shared)
        try:
            pickler.dump(value)
        except Exception as error:
            if (eqn := pickler.latest) is None:
                raise
            raise TypeError(
                f"the model's operation {name_of(eqn)} cannot be pickled for the stages: {error}\n"
                f"{user_code.line_of([eqn])}".rstrip()
            ) from error
        return file.getvalue()


def loads(data: bytes, shared: list[Any] | None = None) -> Any:
    """Meshes and devices become those of this thread. It may be called inside a trace."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return (shared or [])[number]

    with jax.ensure_compile_time_eval():
        return Unpickler(io.BytesIO(data)).load()


class _Pickler(pickling.Pickler):
    """`latest` is the operation that it has begun last."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.latest: JaxprEqn | None = None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, JaxprEqn):
            self.latest = obj
            # A library registers its own kernels when it is imported.
            if name_of(obj) == "ffi_call" and (module := _calling_module(obj)):
                state = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2]
                return _empty_equation, (module,), state
            return NotImplemented
        if isinstance(obj, Primitive):
            return pickling.import_by_name, _place_of(obj)
        if compat.is_traceback(obj):
            frame = user_code.innermost(user_code.frames_of(obj))
            place = (frame.filename, frame.lineno, frame.name) if frame else ()
            return compat.traceback_at, place
        if isinstance(obj, (jax.core.Tracer, weakref.ReferenceType)):
            return _LeftBehind, ()
        if isinstance(obj, jax.sharding.AbstractMesh) and not obj.empty:
            return _abstract_mesh, (obj.axis_sizes, obj.axis_names, obj.axis_types)
        if isinstance(obj, jax.Device):
            return _device, (obj.id,)
        return compat.reduce_jaxpr_part(obj) or super().reducer_override(obj)


class _SharingPickler(_Pickler):
    """Copies only JAX's objects, whose custom derivatives no two threads may trace at once."""

    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_id(self, obj: Any) -> int | None:
        own = obj.func if type(obj) is functools.partial else obj
        module = (own if type(own) is types.FunctionType else type(own)).__module__ or ""
        is_copied = type(obj) in _CONTAINERS or module.partition(".")[0] in _OURS
        if type(obj) is int or (is_copied and not isinstance(obj, Primitive)):
            return None
        self._shared.append(obj)
        return len(self._shared) - 1


class _LeftBehind:
    """Stands for a tracer or a weak reference that a custom derivative can reach but never reads.

    A rule that is defined in a module's method reaches them through `self`.
    """


@functools.cache
def _place_of(primitive: Primitive) -> tuple[str, str]:
    """The module and the name of a primitive, which must stay one object for its rules to apply."""
    # JAX's own come first, so that a stage imports no library that merely refers to one.
    for module, names in sorted(_importable(), key=lambda each: not each[0].startswith("jax.")):
        for name, value in list(names.items()):
            if value is primitive:
                return module, name
    raise TypeError("its primitive is not a global of a module that the stages can import")


def _calling_module(eqn: JaxprEqn) -> str | None:
    frames = user_code.outside_jax(user_code.frames_of(eqn.source_info.traceback))
    file = frames[-1].filename if frames else ""
    return next((module for module, names in _importable() if names.get("__file__") == file), None)


def _importable() -> list[tuple[str, dict[str, Any]]]:
    """The name and the globals of each loaded module but the script, which may have two names."""
    return [
        (name, vars(module))
        for name, module in sys.modules.copy().items()
        if isinstance(module, types.ModuleType) and module is not sys.modules["__main__"]
    ]


def _empty_equation(module: str) -> JaxprEqn:
    importlib.import_module(module)
    return object.__new__(JaxprEqn)


def _abstract_mesh(sizes: Any, names: Any, axis_types: Any) -> jax.sharding.AbstractMesh:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.sharding.AbstractMesh(sizes, names, axis_types, abstract_device=device)


def _device(number: int) -> Any:
    devices = jax.local_devices()
    return devices[number % len(devices)]
