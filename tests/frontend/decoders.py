"""One small decoder, with its KV cache kept and updated in each of the ways that people write."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

L, B, T, D, V = 6, 2, 8, 4, 11


def make_params():
    random = np.random.default_rng(0)
    draw = lambda *shape: (random.normal(size=shape) / 2).astype(np.float32)  # noqa: E731
    return {"table": draw(V, D), "blocks": {"qkv": draw(L, D, 3 * D), "out": draw(L, D, D)}}


def block(w, x, start, remember):
    """`remember(k, v)` gives the keys and values of all positions, and anything else."""
    q, k, v = jnp.split(x @ w["qkv"], 3, -1)
    keys, values, rest = remember(k, v)
    visible = jnp.arange(keys.shape[1]) <= start + jnp.arange(x.shape[1])[:, None]
    shares = jax.nn.softmax(jnp.where(visible, q @ keys.mT, -1e9))
    return x + jnp.tanh(shares @ values @ w["out"]), rest


def row(tree, i):
    return jax.tree.map(lambda leaf: leaf[i], tree)


# From a cache of all layers, a layer's number, a position, and the new keys and values.


def by_update_slice(cache, i, start, k, v):
    cache = lax.dynamic_update_slice(cache, jnp.stack([k, v])[None], (i, 0, 0, start, 0))
    return cache[i, 0], cache[i, 1], cache


def by_scatter(cache, i, start, k, v):
    places = np.arange(B)[:, None], start + jnp.arange(k.shape[1])
    cache = cache.at[i, 0, *places].set(k).at[i, 1, *places].set(v)
    return *cache[i], cache


def by_whole_rows(cache, i, start, k, v):
    own = lax.dynamic_update_slice_in_dim(jnp.take(cache, i, 0), jnp.stack([k, v]), start, 2)
    return *own, cache.at[i].set(own)


def layers_second(cache, i, start, k, v):
    for kind, new in enumerate([k, v]):
        cache = lax.dynamic_update_slice(cache, new[None, None], (kind, i, 0, start, 0))
    return cache[0, i], cache[1, i], cache


def layer(update, start, carry, i, w):
    x, cache = carry
    return block(w, x, start, functools.partial(update, cache, i, start))


# From `step(carry, i, weights)`, the first carry and the stacked weights, to the last carry.


def python_loop(step, carry, blocks):
    for i in range(L):
        carry = step(carry, i, row(blocks, i))
    return carry


def scan_with_indices(step, carry, blocks, first=0, reverse=False):
    xs = first + jnp.arange(len(blocks["out"])), blocks
    return lax.scan(lambda carry, xs: (step(carry, *xs), None), carry, xs, reverse=reverse)[0]


def scan_with_a_counter(step, carry, blocks):
    def body(carry, w):
        return (jax.checkpoint(step)(*carry, w), carry[1] + 1), None

    return lax.scan(body, (carry, 0), blocks)[0][0]


def fori_loop(step, carry, blocks):
    return lax.fori_loop(0, L, lambda i, carry: step(carry, i, row(blocks, i)), carry)


def one_layer_and_two_scans(step, carry, blocks):
    carry = scan_with_indices(step, step(carry, 0, row(blocks, 0)), row(blocks, slice(1, 3)), 1)
    return scan_with_indices(step, carry, row(blocks, slice(3, L)), 3)


def threaded(loop, update):
    return lambda blocks, x, start, cache: loop(
        functools.partial(layer, update, start), (x, cache), blocks
    )


def own_row(start, x, xs):
    x, cache = layer(by_update_slice, start, (x, xs[1][None]), 0, xs[0])
    return x, cache[0]


def scanned(blocks, x, start, cache):
    return lax.scan(functools.partial(own_row, start), x, (blocks, cache))


def restacked(blocks, x, start, cache):
    rows = []
    for i in range(L):
        x, new = own_row(start, x, (row(blocks, i), cache[i]))
        rows.append(new)
    return x, jnp.stack(rows)


def emptied_at_the_start(blocks, x, start, cache):
    return FORMS["carry"](blocks, x, start, jnp.where(start == 0, 0, cache))


def overwritten_by_a_prompt(form):
    def layers(blocks, x, start, cache):
        return form(blocks, x, start, jnp.zeros_like(cache) if x.shape[1] > 1 else cache)

    return layers


FORMS = {
    "scanned": scanned,
    "restacked": restacked,
    "updated": threaded(python_loop, by_update_slice),
    "scattered": threaded(python_loop, by_scatter),
    "whole rows": threaded(python_loop, by_whole_rows),
    "layers second": threaded(python_loop, layers_second),
    "carry": threaded(scan_with_indices, by_update_slice),
    "carry, scattered": threaded(scan_with_indices, by_scatter),
    "carry, layers second": threaded(scan_with_indices, layers_second),
    "carry, reversed": threaded(functools.partial(scan_with_indices, reverse=True), by_whole_rows),
    "carry, counter": threaded(scan_with_a_counter, by_whole_rows),
    "fori_loop": threaded(fori_loop, by_scatter),
    "two scans": threaded(one_layer_and_two_scans, by_update_slice),
    "emptied": emptied_at_the_start,
}
FORMS |= {
    f"{name}, overwritten": overwritten_by_a_prompt(FORMS[name])
    for name in ("scanned", "restacked", "updated", "carry")
}


def empty_state(form):
    shape = (2, L, B, T, D) if "layers second" in form else (L, 2, B, T, D)
    return {"cache": np.zeros(shape, np.float32), "position": np.int32(0)}


def decode(form, params, ids, *, state):
    start = state["position"]
    x, cache = FORMS[form](params["blocks"], params["table"][ids], start, state["cache"])
    return x @ params["table"].T, {"cache": cache, "position": start + ids.shape[1]}


def without_a_cache(params, ids, loop=scan_with_indices):
    def step(x, _, w):
        return block(w, x, 0, lambda k, v: (k, v, None))[0]

    return loop(step, params["table"][ids], params["blocks"]) @ params["table"].T
