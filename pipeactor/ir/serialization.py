"""Pickles a graph, so that another process can run it without the function that was traced.

JAX cannot pickle a jaxpr, and what `jax.export` makes can be neither sliced nor analysed. Only the
functions that a trace still holds are pickled as code: callbacks, custom derivatives and policies.
If one does not pickle or carries data, a derivative goes as graphs, and a callback stays behind.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive

from pipeactor.core import compat, pickling, user_code
from pipeactor.ir import builder
from pipeactor.ir.graph import Graph
from pipeactor.ir.primitives import body_of, name_of
from pipeactor.ir.traced_rule import TracedRule, has_own_rule

_CONTAINERS = (tuple, list, dict, set, frozenset, types.CellType)
_OURS = ("jax", "jaxlib", "pipeactor")
_PLACE = ("invars", "outvars", "source_info", "ctx")
_CALLBACKS = ("pure_callback", "io_callback", "debug_callback")


class Kept(dict[int, Any]):
    """Objects that stay in this process, by the numbers that a reader is told in their place."""

    def add(self, obj: Any) -> int:
        self[id(obj)] = obj
        return id(obj)


def dumps(value: Any, kept: Kept, *, same_process: bool = False) -> bytes:
    """`value` may hold graphs. Raises TypeError, with the user's line, if one cannot be sent.

    For a reader in the `same_process`, `kept` gets all the user's own objects, so that none is
    copied. Otherwise it gets only the callbacks that cannot go.
    """
    return _dump(_SharingPickler if same_process else _SendingPickler, value, kept)


def loads(data: bytes, look_up: Callable[[int], Any]) -> Any:
    """`look_up` gives what stands for a kept object. It may be called inside a trace.

    Meshes and devices become those of this thread.
    """

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, id: int | bytes) -> Any:
            return loads(id, look_up) if isinstance(id, bytes) else look_up(id)

    with jax.ensure_compile_time_eval():
        return Unpickler(io.BytesIO(data)).load()


def _dump(cls: type[_KeepingPickler], value: Any, kept: Kept) -> bytes:
    with io.BytesIO() as file:
        pickler = cls(file, kept)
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


class _Pickler(pickling.Pickler):
    """`latest` is the operation that it has begun last."""

    latest: JaxprEqn | None = None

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


class _KeepingPickler(_Pickler):
    def __init__(self, file: io.BytesIO, kept: Kept) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._kept = kept


class _Reference(NamedTuple):
    """Unpickles as the object that has been kept under that number, or is in that pickle."""

    id: int | bytes


class _SendingPickler(_KeepingPickler):
    """Leaves out the user's code where it does not pickle, or would bring weights along."""

    def persistent_id(self, obj: Any) -> int | bytes | None:
        return obj.id if type(obj) is _Reference else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, JaxprEqn):
            if name_of(obj) in _CALLBACKS and not _is_light(callback := obj.params["callback"]):
                params = {**obj.params, "callback": _Reference(self._kept.add(callback))}
                return obj.replace(params=params).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if has_own_rule(obj) and not _is_light(obj.params):
                passes = builder.from_jaxpr(body_of(obj)), self._rule_of(obj)
                inner = _Reference(_dump(_RulePickler, passes, self._kept))
                place = {name: getattr(obj, name) for name in _PLACE}
                return _call_with_rule, (place, inner)
        return super().reducer_override(obj)

    def _rule_of(self, eqn: JaxprEqn) -> TracedRule | str:
        """Or why it has none, which matters only if a stage differentiates the call."""
        try:
            rule = TracedRule(eqn)
            return "it closes over a traced value" if rule.finish() else rule
        except Exception as error:
            return f"{type(error).__name__}: {error}"


class _RulePickler(_SendingPickler):
    """For the graphs of a rule. They may call its function again, so this is where tracing ends."""

    def _rule_of(self, eqn: JaxprEqn) -> str:
        return "it is called by another rule"


def _is_light(code: Any) -> bool:
    return pickling.is_light(code, pickler=_Pickler)


def _call_with_rule(place: dict[str, Any], passes: tuple[Graph, TracedRule | str]) -> JaxprEqn:
    """The call inside a `jit`, which keeps the graphs' constants from becoming operands."""
    primal, rule = passes

    def refuse(*_: Any) -> Any:
        raise ValueError(f"a custom derivative cannot be traced: {rule}")

    def call(*operands: Any) -> list[Any]:
        if isinstance(rule, TracedRule):
            return rule.call(list(operands), [], primal)
        function = jax.custom_vjp(lambda *args: primal(*args))
        function.defvjp(refuse, refuse)
        return function(*operands)

    (made,) = jax.make_jaxpr(jax.jit(call))(*(var.aval for var in place["invars"])).eqns
    return made.replace(**place)


class _SharingPickler(_KeepingPickler):
    """Copies only JAX's objects, whose custom derivatives no two threads may trace at once."""

    def persistent_id(self, obj: Any) -> int | None:
        own = obj.func if type(obj) is functools.partial else obj
        module = (own if type(own) is types.FunctionType else type(own)).__module__ or ""
        is_copied = type(obj) in _CONTAINERS or module.partition(".")[0] in _OURS
        if type(obj) is int or (is_copied and not isinstance(obj, Primitive)):
            return None
        return self._kept.add(obj)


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
