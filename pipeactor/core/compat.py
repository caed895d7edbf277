"""Everything that relies on JAX's private parts.

Each part is looked up when a feature needs it, so a JAX that drops one loses only that feature.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import pkgutil
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, take_current_trace

PRIVATE = {
    "distributed state": "jax._src.distributed:global_state",
    "CPU client": "jax._src.xla_bridge:make_cpu_client",
    "gloo": "jax._src.lib:_jax.make_gloo_tcp_collectives",
    "poison": "jax.experimental.transfer:TransferConnection._poison_connection",
    "settings": "jax._src.config:config_states",
    "backends started": "jax._src.xla_bridge:backends_are_initialized",
}
_Traceback: Any = type(source_info_util.current().traceback)
_CUSTOM_CALLS = {"CustomJVPTraced": "custom_jvp_call", "CustomVJPTraced": "custom_vjp_call"}


class UnsupportedJaxError(RuntimeError):
    """This JAX lacks a private part that one feature needs."""

    def __init__(self, feature: str, part: str) -> None:
        super().__init__(
            f"{feature} needs {part}, which JAX {jax.__version__} does not have; upgrade "
            "pipeactor, or install an earlier JAX"
        )


def _private(key: str, feature: str) -> Any:
    try:
        return pkgutil.resolve_name(PRIVATE[key])
    except (ImportError, AttributeError):
        raise UnsupportedJaxError(feature, PRIVATE[key].replace(":", ".")) from None


def listen_for_gloo_on(host: str) -> None:
    """Bind gloo to `host`, before the backend starts. By itself it takes the machine's name."""
    if jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
        return
    from jax.extend.backend import register_backend_factory

    state, make_client, make_gloo = (
        _private(key, "shards > 1") for key in ("distributed state", "CPU client", "gloo")
    )
    register_backend_factory(
        "cpu",
        lambda: make_client(make_gloo(state.client, hostname=host)),
        priority=0,
        fail_quietly=False,
    )


def fail_pending_pulls(connection: Any) -> None:
    """Fail the pulls on a transfer connection, which would hold up every later program."""
    _private("poison", "recovering while a pull is pending")(connection)


def context_manager_of(setting: str) -> Any:
    """What sets a setting for one thread, where `jax` exports nothing. None if nothing can."""
    return _private("settings", f"giving {setting} to another thread").get(setting)


def without_constant_folding() -> contextlib.AbstractContextManager[Any]:
    """Undoes `jax.ensure_compile_time_eval` for a block, where this JAX allows that."""
    with contextlib.suppress(UnsupportedJaxError):
        if (manager := context_manager_of("eager_constant_folding")) is not None:
            return manager(False)
    return contextlib.nullcontext()


def has_started_backends() -> bool:
    """Asks without starting them. It is False where this JAX cannot tell."""
    try:
        return bool(_private("backends started", "this check")())
    except UnsupportedJaxError:
        return False


def classic_form(eqn: JaxprEqn) -> tuple[str, Mapping[str, Any]]:
    """The name and parameters that the operation has without `jax_remat3` and its like.

    Those settings wrap each operation in one primitive. What is not recognised keeps that name.
    """
    if (inner := eqn.params.get("_prim")) is not None:
        kind, params = type(inner).__name__, getattr(inner, "params", {})
        if kind == "CheckpointName":
            return "name", params
        if kind == "RematTraced" and {"jaxpr", "policy"} <= params.keys():
            return "remat2", {"prevent_cse": True, **params, "differentiated": False}
        body = getattr(params.get("traced"), "jaxpr", None)
        if kind in _CUSTOM_CALLS and body is not None and len(body.in_avals) == len(eqn.invars):
            return _CUSTOM_CALLS[kind], {"call_jaxpr": body}
    return eqn.primitive.name, eqn.params


def is_from_jax_numpy(eqn: JaxprEqn) -> bool:
    """Whether a high-level primitive, as `searchsorted` has, is one of `jax.numpy`'s own."""
    return type(eqn.params.get("_prim")).__module__.startswith("jax._src.numpy.")


def expand(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Apply a high-level primitive as the ordinary ones that it stands for."""
    primitive: Any = eqn.primitive
    return primitive.to_lojax(*operands, **eqn.params)


def closed_over_operands(eqn: JaxprEqn) -> int:
    """How many leading operands of a call with a custom derivative come from its closure."""
    if (inner := eqn.params.get("_prim")) is not None:
        if "static_argnums" in getattr(inner, "params", {}):  # JAX 0.10 leaves them in the body
            return 0
        return len(jax.tree.leaves(getattr(inner, "in_avals", [()])[0]))
    return eqn.params.get("num_consts", 0)


def is_jaxs_rule(eqn: JaxprEqn) -> bool:
    """Whether the call is known to have one of JAX's own `custom_jvp` rules, as `relu` has."""
    try:
        rule = eqn.params["jvp_jaxpr_fun"].debug_info.func_filename
        name = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name
    except (KeyError, AttributeError):
        return False
    is_jaxs = str(rule).startswith(os.path.dirname(jax.__file__) + os.sep)
    # `defjvps` wraps anybody's rule in a function of that file.
    return is_jaxs and (not rule.endswith("custom_derivatives.py") or name in ("relu", "relu6"))


def watch_operations(callback: Callable[[JaxprEqn], None]) -> Callable[[], None]:
    """Within `jax.make_jaxpr`: call back with each further operation, as soon as it is made.

    The callback may differentiate the operation. To run a backward pass that it has kept, first
    call the function that this returns, once the operations' calls are over.
    """
    feature = "checking what a Model's custom derivatives close over"
    emptied: list[tuple[Any, Any]] = []

    def refill() -> None:
        for store, value in emptied:
            store.store(value)

    class Watched(list[Any]):
        def append(self, entry: Any) -> None:
            super().append(entry)
            callback(eqn := entry() if callable(entry) else entry)  # it may be a weak reference
            # The call is not over, and JAX will insist that its rule has not run.
            for param, name in (("jvp_jaxpr_fun", "jvp"), ("fwd_jaxpr_thunk", "fwd")):
                if param not in eqn.params:
                    continue
                try:
                    thunk = inspect.getclosurevars(eqn.params[param].f).nonlocals["fn"]
                    for store in inspect.getclosurevars(thunk).nonlocals[name].stores:
                        if store is not None:
                            with contextlib.suppress(Exception):  # it is empty
                                emptied.append((store, store.val))
                            store.reset()
                except (AttributeError, KeyError, TypeError):
                    raise UnsupportedJaxError(feature, "WrappedFun.stores") from None

    with take_current_trace() as trace:
        frame: Any = getattr(trace, "frame", None)
    if not isinstance(getattr(frame, "tracing_eqns", None), list):
        raise UnsupportedJaxError(feature, "JaxprStackFrame.tracing_eqns")
    frame.tracing_eqns = Watched(frame.tracing_eqns)
    return refill


def reduce_jaxpr_part(obj: Any) -> Any:
    """How to pickle those parts of a jaxpr that JAX pickles wrongly or not at all, or else None."""
    name = type(obj).__name__
    if name == "JaxprEqnContext":
        slots = [slot for slot in type(obj).__slots__ if slot[0] != "_" and hasattr(obj, slot)]
        return _immutable, (type(obj), {slot: getattr(obj, slot) for slot in slots})
    if name == "TypedNdArray":
        return type(obj), (obj.val, obj.aval)
    if isinstance(obj, jax.core.Trace):  # a custom derivative reads this of the trace that made it
        return types.SimpleNamespace, (), {"requires_low": getattr(obj, "requires_low", True)}
    return None


def _immutable(cls: type, attributes: Mapping[str, Any]) -> Any:
    obj: Any = object.__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)
    return obj


def is_traceback(obj: Any) -> bool:
    """Whether it is one of XLA's, as each operation of a jaxpr has."""
    return type(obj) is _Traceback


@functools.lru_cache(4096)
def traceback_at(file: str = "", line: int = 0, function: str = "") -> Any:
    """XLA's tracebacks can only be captured, so this runs code that claims to be at that line."""
    if not file:
        return None
    code = (lambda capture: capture()).__code__
    code = code.replace(co_filename=file, co_firstlineno=line, co_name=function)
    return types.FunctionType(code.replace(co_qualname=function), {})(_Traceback.get_traceback)


def pytree_functions(cls: type) -> tuple[Callable[..., Any], ...] | None:
    """The arguments that `register_pytree_node` was given after `cls`, if they can be found.

    JAX has no way to ask for them, but its registry shows them to the garbage collector: the class
    twice, then its two functions.
    """
    held = gc.get_referents(jax.tree_util.default_registry)
    start = next((i for i, entry in enumerate(held) if entry is cls), len(held))
    match held[start + 1 : start + 4]:
        case [again, flatten, unflatten] if again is cls and callable(unflatten):
            if not callable(flatten) or isinstance(flatten, type):  # the next class, or a field
                return None
            made_by_jax = inspect.isfunction(flatten) and flatten.__module__.startswith("jax.")
            captured = inspect.getclosurevars(flatten).nonlocals if made_by_jax else {}
            method = getattr(cls, "tree_flatten_with_keys", None)
            return flatten, unflatten, captured.get("flatten_with_keys", method)
    return None
