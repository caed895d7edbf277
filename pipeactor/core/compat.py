"""Everything that relies on JAX's private parts.

Each part is looked up when a feature needs it, so a JAX that drops one loses only that feature.
"""

from __future__ import annotations

import gc
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import jax

PRIVATE = {
    "distributed state": "jax._src.distributed:global_state",
    "CPU client": "jax._src.xla_bridge:make_cpu_client",
    "gloo": "jax._src.lib:_jax.make_gloo_tcp_collectives",
    "poison": "jax.experimental.transfer:TransferConnection._poison_connection",
    "settings": "jax._src.config:config_states",
    "backends started": "jax._src.xla_bridge:backends_are_initialized",
}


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


def has_started_backends() -> bool:
    """Asks without starting them. It is False where this JAX cannot tell."""
    try:
        return bool(_private("backends started", "this check")())
    except UnsupportedJaxError:
        return False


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
