"""Small models in plain JAX, written with no thought of being cut."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY, WIDTH = 24, 8


class Architecture(NamedTuple):
    """`batch(rows, length)` gives x and the targets. The loss is a mean over the rows."""

    fn: Callable
    params: Any
    loss: Callable
    batch: Callable
    state: Any = None


class Draws:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def matrix(self, *shape):
        scale = np.prod(shape[:-1]) ** -0.5
        return (self.random.normal(size=shape) * scale).astype(np.float32)

    def gain(self, width):
        return 1 + self.matrix(100, width)[0]

    def attention(self, width):
        return {"gain": self.gain(width)} | {name: self.matrix(width, width) for name in "qkvo"}

    def mlp(self, width):
        return {
            "gain": self.gain(width),
            "up": self.matrix(width, 4 * width),
            "bias": self.matrix(100, 4 * width)[0],
            "down": self.matrix(4 * width, width),
        }

    def block(self, width):
        return {"attention": self.attention(width), "mlp": self.mlp(width)}


def tokens(rows, length, seed=0):
    """Token 0 is padding."""
    ids = np.random.default_rng([seed, length]).integers(1, VOCABULARY, (rows, length), np.int32)
    ids[::2, -1] = 0
    return ids


def images(rows, size, seed=0):
    return np.random.default_rng([seed, size]).normal(size=(rows, size, 4, 2)).astype(np.float32)


def normalize(gain, h):
    return h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-5) * gain


def attend(p, h, mask, angles=None, memory=None):
    x = normalize(p["gain"], h)
    source = x if memory is None else memory
    q, k, v = x @ p["q"], source @ p["k"], source @ p["v"]
    if angles is not None:
        q, k = (a * jnp.cos(angles) + jnp.roll(a, 1, -1) * jnp.sin(angles) for a in (q, k))
    scores = jnp.einsum("bqd,bkd->bqk", q, k) / q.shape[-1] ** 0.5
    return h + jax.nn.softmax(jnp.where(mask, scores, -1e9)) @ v @ p["o"]


def feed_forward(p, h):
    return h + jax.nn.silu(normalize(p["gain"], h) @ p["up"] + p["bias"]) @ p["down"]


def block(p, h, mask, angles):
    return feed_forward(p["mlp"], attend(p["attention"], h, mask, angles))


def mask_and_angles(ids, width):
    length = ids.shape[1]
    mask = jnp.tril(jnp.ones((length, length), bool)) & (ids != 0)[:, None, :]
    return mask, jnp.cumsum(ids != 0, 1)[..., None] / (1.0 + jnp.arange(width))


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def text_batch(rows, length):
    return tokens(rows, length), tokens(rows, length, seed=1)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def decoder(blocks=4, width=WIDTH, vocabulary=VOCABULARY, scan=False, wrap=lambda block: block):
    draws = Draws()
    layers = [draws.block(width) for _ in range(blocks)]
    params = {
        "blocks": stack(layers) if scan else layers,
        "gain": draws.gain(width),
        "table": draws.matrix(width, vocabulary).T.copy(),
    }

    def fn(params, ids):
        mask, angles = mask_and_angles(ids, width)
        h, step = params["table"][ids], wrap(block)
        if scan:
            h, _ = jax.lax.scan(lambda h, p: (step(p, h, mask, angles), None), h, params["blocks"])
        else:
            for p in params["blocks"]:
                h = step(p, h, mask, angles)
        return normalize(params["gain"], h) @ params["table"].T

    return Architecture(fn, params, cross_entropy, text_batch)


def encoder_decoder(encoders=1, decoders=3):
    draws = Draws()
    params = {
        "table": draws.matrix(VOCABULARY, WIDTH),
        "encoder": [draws.block(WIDTH) for _ in range(encoders)],
        "decoder": [
            {"cross": draws.attention(WIDTH), "mlp": draws.mlp(WIDTH)} for _ in range(decoders)
        ],
    }

    def fn(params, x):
        visible = (x["source"] != 0)[:, None, :]
        memory = params["table"][x["source"]]
        for p in params["encoder"]:
            memory = block(p, memory, visible, None)
        h = params["table"][x["target"]]
        for p in params["decoder"]:
            h = feed_forward(p["mlp"], attend(p["cross"], h, visible, memory=memory))
        return h @ params["table"].T

    def batch(rows, length):
        x = {"source": tokens(rows, length + 2, seed=2), "target": tokens(rows, length)}
        return x, tokens(rows, length, seed=1)

    return Architecture(fn, params, cross_entropy, batch)


def convolve(kernel, x, stride=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, 1), "SAME", dimension_numbers=numbers)


def squared_error(y, targets):
    return jnp.mean((y - targets) ** 2)


def unet():
    draws = Draws()
    params = {
        "down": [draws.matrix(3, 3, *sizes) for sizes in ((2, 4), (4, 8))],
        "middle": [draws.matrix(3, 3, 8, 8) for _ in range(2)],
        "up": [draws.matrix(3, 3, *sizes) for sizes in ((16, 4), (8, 2))],
    }

    def fn(params, x):
        h, skips = x, []
        for kernel in params["down"]:
            skips.append(jnp.tanh(convolve(kernel, h)))
            h = skips[-1][:, ::2]
        for kernel in params["middle"]:
            h = jnp.tanh(convolve(kernel, h))
        for kernel in params["up"]:
            h = jnp.tanh(convolve(kernel, jnp.concatenate([h.repeat(2, 1), skips.pop()], -1)))
        return x + h

    def batch(rows, length):
        return images(rows, 4 * length), images(rows, 4 * length, seed=1)

    return Architecture(fn, params, squared_error, batch)


def resnet(blocks=4, channels=4):
    draws = Draws()
    params = {
        "stem": draws.matrix(3, 3, 2, channels),
        "blocks": [
            {"kernel": draws.matrix(3, 3, channels, channels), "gain": draws.gain(channels)}
            for _ in range(blocks)
        ],
        "head": draws.matrix(channels, 3),
    }
    zeros = np.zeros(channels, np.float32)
    state = [{"mean": zeros, "variance": zeros + 1} for _ in range(blocks)]

    def fn(params, x, *, state, train):
        h, updated = convolve(params["stem"], x), []
        for p, running in zip(params["blocks"], state, strict=True):
            y = convolve(p["kernel"], h)
            now = {"mean": y.mean((0, 1, 2)), "variance": y.var((0, 1, 2))} if train else running
            updated.append(jax.tree.map(lambda a, b: 0.9 * a + 0.1 * b, running, now))
            y = (y - now["mean"]) * jax.lax.rsqrt(now["variance"] + 1e-5) * p["gain"]
            h = h + jax.nn.softplus(y)
        return h.mean((1, 2)) @ params["head"], updated

    def batch(rows, length):
        return images(rows, length), np.arange(rows, dtype=np.int32) % 3

    return Architecture(fn, params, cross_entropy, batch, state)


def mixture_of_experts(blocks=4, experts=3):
    draws = Draws()
    params = {
        "embed": draws.matrix(VOCABULARY, WIDTH),
        "blocks": [
            {
                "router": draws.matrix(WIDTH, experts),
                "up": draws.matrix(experts, WIDTH, 2 * WIDTH),
                "down": draws.matrix(experts, 2 * WIDTH, WIDTH),
            }
            for _ in range(blocks)
        ],
        "head": draws.matrix(WIDTH, VOCABULARY),
    }

    def fn(params, ids):
        h, imbalance = params["embed"][ids], 0.0
        for p in params["blocks"]:
            chances = jax.nn.softmax(normalize(1, h) @ p["router"])
            top, chosen = jax.lax.top_k(chances, 2)
            picks = jax.nn.one_hot(chosen, experts)
            imbalance += experts * jnp.sum(picks.mean((0, 1, 2)) * chances.mean((0, 1)))
            hidden = jnp.tanh(jnp.einsum("btd,edf->btef", h, p["up"]))
            gates = (picks * top[..., None]).sum(2)
            h = h + jnp.einsum("btef,efd->btd", hidden * gates[..., None], p["down"])
        return {"logits": h @ params["head"], "imbalance": imbalance}

    def loss(y, labels):
        return cross_entropy(y["logits"], labels) + 0.1 * y["imbalance"]

    return Architecture(fn, params, loss, text_batch)


def two_towers():
    draws = Draws()
    params = {
        "image": [draws.matrix(8, WIDTH), draws.mlp(WIDTH), draws.mlp(WIDTH)],
        "text": [draws.matrix(VOCABULARY, WIDTH), draws.mlp(WIDTH), draws.mlp(WIDTH)],
        "temperature": np.float32(-1.0),
    }

    def tower(layers, h):
        for p in layers:
            h = feed_forward(p, h)
        return normalize(1, h.mean(1))

    def fn(params, x):
        pixels = x["image"].reshape(*x["image"].shape[:2], 8)
        image = tower(params["image"][1:], pixels @ params["image"][0])
        text = tower(params["text"][1:], params["text"][0][x["text"]])
        return image @ text.T * jnp.exp(params["temperature"])

    def loss(similarity, _):
        pairs = jnp.arange(len(similarity))
        return (cross_entropy(similarity, pairs) + cross_entropy(similarity.T, pairs)) / 2

    def batch(rows, length):
        return {"image": images(rows, length), "text": tokens(rows, length)}, None

    return Architecture(fn, params, loss, batch)


ARCHITECTURES = {
    "decoder": decoder,
    "scanned decoder": functools.partial(decoder, scan=True),
    "encoder-decoder": encoder_decoder,
    "U-Net": unet,
    "ResNet": resnet,
    "mixture of experts": mixture_of_experts,
    "two towers": two_towers,
}
