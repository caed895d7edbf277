"""A small language model, and how to squeeze it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pipeactor as pa

WIDTH, VOCABULARY = 8, 1024
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5, momentum=0.9))


def weights(blocks=6, vocabulary=VOCABULARY):
    def draw(*shape):
        return random.normal(size=shape).astype(np.float32) / 4

    random = np.random.default_rng(0)
    stacked = {"up": draw(blocks, 16 * WIDTH, WIDTH), "down": draw(blocks, 16 * WIDTH, WIDTH)}
    return {"table": draw(vocabulary, WIDTH), "blocks": stacked}


def block(w, h):
    return h + jnp.tanh(jnp.sin(h @ w["up"].T) * 2) @ w["down"] / 8


def scanned(params, ids, block=block):
    h, _ = jax.lax.scan(lambda h, w: (block(w, h), None), params["table"][ids], params["blocks"])
    return h @ params["table"].T


def unrolled(params, ids, block=block):
    h = params["table"][ids]
    for i in range(len(params["blocks"]["up"])):
        h = block(jax.tree.map(lambda w, i=i: w[i], params["blocks"]), h)
    return h @ params["table"].T


def loss(logits, ids):
    nll = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
    return nll.mean(where=ids[:, 1:] % 5 > 0)


def text(rows=4, length=64, vocabulary=VOCABULARY):
    return np.random.default_rng(1).integers(0, vocabulary, (rows, length), np.int32)


def gradient(fn, params, ids):
    return jax.jit(jax.value_and_grad(lambda p: loss(fn(p, ids), ids)))(params)


def explain(model, ids, stages=2, **options):
    options |= {"loss": loss, "optimizer": OPTIMIZER, "example_targets": ids}
    return pa.explain(model, ids, stages, **options)


def trainer_of(model, ids, stages=2, **options):
    options = {"example": ids, "example_targets": ids, "launcher": pa.InProcess(), **options}
    return pa.Trainer(model, loss, OPTIMIZER, stages=stages, **options)


def least_bytes(model, ids, stages=2, **options):
    """The peak of the leanest plan, which the message rounds up to MiB."""
    with pytest.raises(ValueError, match="no plan fits") as caught:
        explain(model, ids, stages, memory=1, **options)
    number, unit = re.search(r"needs ([\d.]+) (\w)iB", str(caught.value)).groups()
    return int((float(number) + 0.1) * 1024 ** " KMG".index(unit))
