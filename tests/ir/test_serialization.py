"""A graph that has been pickled computes what its function does, in both passes."""

import functools
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.extend.core import Primitive

from pipeactor.core import user_code
from pipeactor.ir import builder, serialization
from pipeactor.ir.primitives import JIT

X = np.linspace(0.1, 1, 4, dtype=np.float32)
stop = jax.lax.stop_gradient


@jax.custom_vjp
def doubled(x):
    return x * 2


doubled.defvjp(lambda x: (x * 2, x), lambda x, g: (g * x,))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def times(n, x):
    return x * n


times.defjvp(lambda n, primals, tangents: (times(n, primals[0]), tangents[0] * 5))


def with_ref(x):
    ref = jax.new_ref(x)
    ref[...] += x
    return ref[...]


def with_policy(x):
    policy = jax.checkpoint_policies.save_only_these_names("sine")
    return jax.checkpoint(lambda y: checkpoint_name(jnp.sin(y), "sine") * x, policy=policy)(x)


def rule_in_a_method(x):
    from flax import linen

    class Scaled(linen.Module):
        scale: float = 3.0

        @linen.compact
        def __call__(self, x):
            f = jax.custom_vjp(lambda x: x)
            f.defvjp(lambda x: (x, None), lambda _, g: (g * self.scale,))
            return f(linen.Dense(4)(x))

    return Scaled().apply({"params": {"Dense_0": {"kernel": jnp.outer(x, x), "bias": x}}}, x)


def checked(x):
    import equinox

    return equinox.error_if(x, x[0] > 100, "too large")


FUNCTIONS = {
    "JAX's rules": lambda x: jax.nn.softmax(jax.nn.relu(x)) * x,
    "custom_vjp": doubled,
    "custom_jvp": lambda x: times(3, x),
    "custom_gradient": jax.custom_gradient(lambda x: (x * x, lambda g: g * x)),
    "rules under vmap": lambda x: jax.vmap(doubled)(jax.vmap(jax.nn.relu)(x)),
    "rules in a scan": lambda x: jax.lax.scan(lambda h, w: (doubled(h * w), None), x, X)[0],
    "a gradient inside": jax.grad(lambda x: jax.nn.softplus(doubled(x)).sum()),
    "a rule in a method": rule_in_a_method,
    "cond": lambda x: jax.lax.cond(x[0] > 0, doubled, jnp.sin, x),
    "policy": with_policy,
    "ref": with_ref,
    "key": lambda x: x * jax.random.uniform(jax.random.key(3), x.shape),
    "constants in a jit": jax.jit(lambda x: x * jnp.asarray(X) * np.arange(4) + 1),
    "solve": lambda x: jnp.linalg.solve(2 * jnp.eye(4) + x, x),
    "callback": lambda x: x * io_callback(np.sin, jax.ShapeDtypeStruct((4,), x.dtype), stop(x)),
    "device": lambda x: jax.device_put(x * x, jax.devices()[0]),
    "a library's primitives": checked,
}


def graph_of(fn):
    return builder.trace(lambda x: [fn(x)], [X], JIT, mark_remats=True)


def copied(graph, same_process=False):
    kept = serialization.Kept()
    return serialization.loads(
        serialization.dumps(graph, kept, same_process=same_process), kept.get
    )


def both_passes(fn):
    return jax.jit(jax.value_and_grad(lambda x: fn(x).sum()))(X)


@pytest.mark.quick
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_copy_gives_the_value_and_the_gradient(name):
    graph, expected = graph_of(FUNCTIONS[name]), both_passes(FUNCTIONS[name])
    for same_process in (False, True):
        found = both_passes(lambda x: copied(graph, same_process)(x)[0])  # noqa: B023
        np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-6)


@pytest.mark.quick
def test_an_operation_keeps_the_users_line():
    (op,) = copied(graph_of(lambda x: jax.lax.sin(x))).ops
    assert "graph_of(lambda x: jax.lax.sin(x))" in user_code.line_of([op.eqn])


@pytest.mark.quick
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "custom" in name or "rule" in name])
def test_a_rule_that_goes_as_graphs_gives_the_value_and_the_gradient(name, monkeypatch):
    monkeypatch.setattr(serialization, "_is_light", lambda _: False)
    found = both_passes(lambda x: copied(graph_of(FUNCTIONS[name]))(x)[0])
    np.testing.assert_allclose(np.hstack(found), np.hstack(both_passes(FUNCTIONS[name])), rtol=1e-6)


def test_such_a_rule_that_fails_is_blamed_only_when_it_is_needed():
    lock = threading.Lock()
    f = jax.custom_vjp(lambda x: x * 2)
    f.defvjp(lambda x: (x * 3, None), lambda _, g: (g * len(lock),))
    graph = copied(graph_of(f))
    np.testing.assert_allclose(graph(X)[0], 2 * X)
    with pytest.raises(ValueError, match=r"cannot be traced: TypeError.*has no len"):
        both_passes(lambda x: graph(x)[0])


def test_what_cannot_be_sent_is_named_with_its_line_and_still_works_in_this_process():
    lock = threading.Lock()

    def fn(x):
        return jax.lax.scan(jax.checkpoint(lambda h, w: (h * w, None), policy=policy), x, X)[0]

    def policy(*_, **__):
        return lock.locked()

    with pytest.raises(TypeError, match=r"(?s)mul cannot be pickled.*lock.*jax.checkpoint"):
        copied(graph_of(fn))
    np.testing.assert_allclose(copied(graph_of(fn), True)(X)[0], fn(X))

    local = Primitive("local")
    local.def_abstract_eval(lambda x: x)
    with pytest.raises(TypeError, match=r"operation local .* not a global of a module"):
        copied(graph_of(local.bind))


def test_the_module_that_calls_a_kernel_is_imported_so_that_it_can_register_it(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "import jax\ndef call(x):\n    return jax.ffi.ffi_call('kernel', jax.typeof(x))(x)\n"
    )
    script = """
import sys
from pipeactor.ir import builder, serialization
import kernels
data = serialization.dumps(builder.trace(lambda x: [kernels.call(x)], [1.0]), None)
del sys.modules["kernels"]
print(serialization.loads(data, None).ops[0].eqn.params["target_name"], "kernels" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "kernel True\n", done.stderr
