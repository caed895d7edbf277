"""cloudpickle, taught about pytree classes that exist only in the caller's script.

Plain cloudpickle sends such a class without its registration with JAX, shows its metaclass no
fields (an Equinox module would have no leaves), and overwrites its methods when it comes back.
It also copies the sentinels that such classes keep in their static data.
"""

from __future__ import annotations

import dataclasses
import importlib
import io
import marshal
import pickle
import sys
import threading
import types
import uuid
import weakref
from functools import reduce
from typing import Any

import cloudpickle
import jax
import numpy as np

from pipeactor.core import registration, sharding

_LIBRARIES = {"jax", "equinox", "flax"}
_SELF_REGISTERING = {*_LIBRARIES, "builtins", "collections", "functools"}

LIGHT_BYTES = 1 << 18
"""Code stays far below this. A function that pickles to more is carrying data."""

_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_unfinished: weakref.WeakSet[type] = weakref.WeakSet()
_lock = threading.RLock()


def dumps(value: Any) -> bytes:
    with io.BytesIO() as file:
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue()


def loads(data: Any) -> Any:
    return pickle.loads(data)


def dumps_apart(value: Any) -> tuple[bytes, list[np.ndarray]]:
    """A pickle without the large arrays, and those as NumPy's, so that none is copied here."""
    found: dict[int, tuple[int, Any]] = {}

    class WithoutArrays(Pickler):
        def persistent_id(self, obj: Any) -> tuple[int, bool] | None:
            if not _is_large_array(obj):
                return None
            return found.setdefault(id(obj), (len(found), obj))[0], isinstance(obj, jax.Array)

    with io.BytesIO() as file:
        WithoutArrays(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue(), [np.asarray(array) for _, array in found.values()]


def loads_apart(data: bytes, arrays: list[Any]) -> Any:
    """It empties `arrays`, and lets go of each one as soon as JAX has made its copy."""

    class WithArrays(pickle.Unpickler):
        def persistent_load(self, id: tuple[int, bool]) -> Any:
            number, is_jax = id
            if is_jax and isinstance(arrays[number], np.ndarray):
                arrays[number] = jax.device_put(arrays[number]).block_until_ready()
            return arrays[number]

    value = WithArrays(io.BytesIO(data)).load()
    arrays.clear()
    return value


def _is_large_array(obj: Any) -> bool:
    if type(obj) in (np.ndarray, np.memmap):
        return obj.nbytes > LIGHT_BYTES and not obj.dtype.hasobject
    if not isinstance(obj, jax.Array) or isinstance(obj, jax.core.Tracer):
        return False
    is_plain = isinstance(obj.dtype, np.dtype) and not obj.weak_type
    return is_plain and obj.nbytes > LIGHT_BYTES


def is_light(value: Any, most: float = LIGHT_BYTES, pickler: type[Pickler] | None = None) -> bool:
    """Whether it pickles, and to `most` bytes or fewer. It stops there, and keeps none of them."""

    class Counter:
        size = 0

        def write(self, data: Any) -> None:
            self.size += memoryview(data).nbytes
            if self.size > most:
                raise OverflowError

    class Weighing(pickler or Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if is_keras_layer(obj):
                raise OverflowError
            return super().reducer_override(obj)

    try:
        Weighing(Counter(), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:
        return False
    return True


def is_keras_layer(obj: Any) -> bool:
    """Keras pickles one by saving all its weights, and then builds another from its config."""
    return issubclass(type(obj), getattr(sys.modules.get("keras"), "Layer", ()))


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            # cloudpickle drops the file's name, which tracebacks need. Version 2 is reproducible.
            return marshal.loads, (marshal.dumps(obj, 2),)
        if type(obj) is jax.custom_vjp:  # in JAX 0.10 its __new__ wants arguments
            return object.__new__, (jax.custom_vjp,), vars(obj)
        if isinstance(obj, jax.sharding.Mesh) and not obj.empty:  # its devices are the caller's
            return sharding.stage_mesh, (obj.axis_names,)
        reduced = super().reducer_override(obj)
        if type(obj) is types.FunctionType and reduced is not NotImplemented:
            return _with_library_globals(obj, reduced)
        if not isinstance(obj, type):
            return _sentinel(obj) if reduced is NotImplemented else reduced
        if reduced is NotImplemented:
            if not _registered_from_outside(obj):
                return reduced
            name = (obj.__module__, obj.__qualname__)
            return import_by_name, name, registration.of(obj), None, None, _register
        if len(reduced) < 6:  # a built-in type
            return reduced
        make, args, state, _, _, set_state = reduced
        is_pytree = registration.is_registered(obj)
        fields = _field_outline(obj) if is_pytree and dataclasses.is_dataclass(obj) else {}
        rest = (set_state, state, set(vars(obj)), registration.of(obj) if is_pytree else None)
        return _begin_class, (_id_of(obj), make, args, fields), rest, None, None, _finish_class


class _Globals:
    """Unpickles as the very globals of a module."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __reduce__(self) -> Any:
        return vars, (self._module,)


def _with_library_globals(function: types.FunctionType, reduced: Any) -> Any:
    """A wrapper such as `jax.checkpoint(f)` uses its library's globals, not copies of them."""
    name = function.__globals__.get("__name__", "")
    if name.partition(".")[0] not in _LIBRARIES or name not in sys.modules:
        return reduced
    make, (code, _, *others), (state, slots), *rest = reduced
    args = (code, _Globals(sys.modules[name]), *others)
    return make, args, (state, slots | {"__globals__": {}}), *rest


def _sentinel(obj: Any) -> Any:
    """An empty object that a module keeps by name is compared with `is`, so it goes by name."""
    module = type(obj).__module__
    if module != "__main__" and module in sys.modules and getattr(obj, "__dict__", None) == {}:
        for name, value in vars(sys.modules[module]).items():
            if value is obj:
                return import_by_name, (module, name)
    return NotImplemented


def _id_of(cls: type) -> str:
    with _lock:
        if cls not in _ids:
            _ids[cls] = uuid.uuid4().hex
            _classes[_ids[cls]] = cls
        return _ids[cls]


def _registered_from_outside(cls: type) -> bool:
    """Whether importing the class may leave it unregistered."""
    if cls.__module__.partition(".")[0] in _SELF_REGISTERING or not registration.is_registered(cls):
        return False
    register, args = registration.of(cls)
    if register is not jax.tree_util.register_pytree_node:
        return True
    module = getattr(args[0], "__module__", None) or "builtins"
    return module != cls.__module__ and module.partition(".")[0] not in _SELF_REGISTERING


def _field_outline(cls: Any) -> dict[str, dict[Any, Any]]:
    """The fields, with the plain metadata that marks some of them static."""
    return {
        field.name: {k: v for k, v in field.metadata.items() if isinstance(v, (int, str))}
        for field in dataclasses.fields(cls)
    }


def import_by_name(module: str, qualified_name: str) -> Any:
    return reduce(getattr, qualified_name.split("."), importlib.import_module(module))


def _begin_class(class_id: str, make: Any, args: Any, fields: dict[str, Any]) -> type:
    with _lock:
        if (cls := _classes.get(class_id)) is not None:
            return cls
        if fields:
            namespace = args[3]
            namespace["__annotations__"] = dict.fromkeys(fields, Any)
            for name, metadata in fields.items():
                namespace[name] = dataclasses.field(kw_only=True, metadata=metadata)
        cls = _classes[class_id] = make(*args)
        _ids[cls] = class_id
        _unfinished.add(cls)
        return cls


def _finish_class(cls: type, rest: Any) -> None:
    set_state, state, attributes, how = rest
    with _lock:
        if cls not in _unfinished:
            return
        _unfinished.discard(cls)
        set_state(cls, state)
        if how is not None:
            for name in set(vars(cls)) - attributes - {"__dict__", "__weakref__"}:
                delattr(cls, name)  # made from the outline; it would hide what is inherited
            _register(cls, how)


def _register(cls: type, how: registration.Registration) -> None:
    with _lock:
        if not registration.is_registered(cls):  # a base class or a metaclass may have seen to it
            how.register(cls, *how.args)
