"""The models on which the planner's predictions are checked. Each is plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


class Workload(NamedTuple):
    """`loss(predict(init(key), x), targets)`."""

    predict: Callable[[Any, Any], Any]
    init: Callable[[Any], Any]
    loss: Callable[[Any, Any], Any]
    x: Any
    targets: Any


class Shape(NamedTuple):
    blocks: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int


SMOLLM2 = Shape(30, 576, 1536, 9, 3, 49152)
LLAMA_70B = Shape(80, 8192, 28672, 64, 8, 128256)


def drawn(shapes: Any, key: Any = None, stack: tuple[int, ...] = ()) -> Any:
    """A tree of tuples as weights. They only look random, since that compiles much sooner."""

    def noise(number: int, shape: tuple[int, ...]) -> jax.Array:
        axes = (jax.lax.broadcasted_iota("float32", shape, axis) for axis in range(len(shape)))
        waves = sum(jnp.sin((1.3 + i) * index + number) for i, index in enumerate(axes))
        return 0.03 * jnp.sin(100 * waves)

    leaves, tree = jax.tree.flatten(shapes, is_leaf=lambda node: isinstance(node, tuple))
    return tree.unflatten([noise(i, (*stack, *shape)) for i, shape in enumerate(leaves)])


def norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = (jnp.arange(x.shape[1])[:, None] * 1e5 ** (-jnp.arange(half) / half))[:, None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def attention_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, kv = shape.width, shape.width // shape.heads * shape.kv_heads
    return {"q": (width, width), "k": (width, kv), "v": (width, kv), "o": (width, width)}


def attention(shape: Shape, w: Any, x: jax.Array, source: jax.Array, causal: bool) -> jax.Array:
    def heads(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:2], -1, shape.width // shape.heads)

    q, k, v = rotated(heads(x @ w["q"])), rotated(heads(source @ w["k"])), heads(source @ w["v"])
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal).reshape(x.shape) @ w["o"]


def block_shapes(shape: Shape) -> dict[str, Any]:
    up = shape.width, shape.hidden
    mlp = {"gate": up, "up": up, "down": up[::-1]}
    return {"attention": attention_shapes(shape), "scale": (2, shape.width), **mlp}


def block(shape: Shape, w: Any, x: jax.Array, causal: bool = True) -> jax.Array:
    h = norm(x) * (1 + w["scale"][0])
    x += attention(shape, w["attention"], h, h, causal)
    h = norm(x) * (1 + w["scale"][1])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def masked_cross_entropy(logits: jax.Array, targets: Any) -> jax.Array:
    nll = optax.softmax_cross_entropy_with_integer_labels(logits, targets["tokens"])
    return (nll * targets["mask"]).sum() / targets["mask"].sum()


def text(rows: int, tokens: int, vocabulary: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    ids = random.integers(0, vocabulary, (rows, tokens + 1), np.int32)
    return ids[:, :-1], {"tokens": ids[:, 1:], "mask": random.random((rows, tokens)) < 0.9}


def llama(shape: Shape, rows: int, tokens: int, tied: bool = True, scan: bool = True) -> Workload:
    """Each block is under `jax.checkpoint`, as in most training scripts."""
    layer, table = jax.checkpoint(partial(block, shape)), (shape.vocabulary, shape.width)

    def predict(params: Any, ids: jax.Array) -> jax.Array:
        x = params["table"][ids]
        if scan:
            x, _ = jax.lax.scan(lambda x, w: (layer(w, x), None), x, params["blocks"])
        for w in () if scan else params["blocks"]:
            x = layer(w, x)
        return norm(x) @ params.get("head", params["table"]).T

    def init(key: jax.Array) -> Any:
        one, head = block_shapes(shape), {} if tied else {"head": table}
        blocks = drawn(one, stack=(shape.blocks,)) if scan else drawn([one] * shape.blocks)
        return drawn({"table": table, **head}) | {"blocks": blocks}

    return Workload(predict, init, masked_cross_entropy, *text(rows, tokens, shape.vocabulary))


def encoder_decoder(shape: Shape, rows: int, tokens: int) -> Workload:
    def predict(params: Any, ids: Any) -> jax.Array:
        source, x = params["table"][ids["source"]], params["table"][ids["target"]]
        for w in params["encoder"]:
            source = block(shape, w, source, causal=False)
        for w in params["decoder"]:
            x = block(shape, w, x + attention(shape, w["cross"], norm(x), source, False))
        return norm(x) @ params["head"]

    half, table = shape.blocks // 2, (shape.vocabulary, shape.width)
    decoder = block_shapes(shape) | {"cross": attention_shapes(shape)}
    shapes = {"encoder": [block_shapes(shape)] * half, "decoder": [decoder] * half}
    init = partial(drawn, shapes | {"table": table, "head": table[::-1]})
    ids, targets = text(rows, tokens, shape.vocabulary)
    x = {"source": ids[:, ::-1], "target": ids}
    return Workload(predict, init, masked_cross_entropy, x, targets)


def convolutional(widths: tuple[int, ...], rows: int, size: int) -> Workload:
    """A residual net, whose first layers have large activations and whose last have the weights."""

    def conv(w: jax.Array, x: jax.Array, stride: int = 1) -> jax.Array:
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, numbers)

    def predict(params: Any, x: jax.Array) -> jax.Array:
        for level in params["levels"]:
            x = conv(level["down"], x, 2)
            for first, second in level["blocks"]:
                x += conv(second, jax.nn.gelu(conv(first, norm(x))))
        return x.mean((1, 2)) @ params["head"]

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    levels = [
        {"down": (3, 3, before, width), "blocks": [[(3, 3, width, width)] * 2] * 3}
        for before, width in zip((3, *widths), widths, strict=False)
    ]
    init = partial(drawn, {"levels": levels, "head": (widths[-1], 100)})
    random = np.random.default_rng(0)
    images = random.standard_normal((rows, size, size, 3), np.float32)
    return Workload(predict, init, loss, images, random.integers(0, 100, rows, np.int32))


def mixture_of_experts(shape: Shape, experts: int, rows: int, tokens: int) -> Workload:
    """In each row, every expert picks its tokens."""

    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        x += attention(shape, w["attention"], norm(x), norm(x), True)
        scores = jax.nn.softmax((h := norm(x)) @ w["router"]).swapaxes(1, 2)
        gates, picked = jax.lax.top_k(scores, 2 * x.shape[1] // experts)
        dispatch = jax.nn.one_hot(picked, x.shape[1])
        hidden = jnp.einsum("becd,edh->bech", jnp.einsum("bect,btd->becd", dispatch, h), w["up"])
        made = jnp.einsum("bech,ehd->becd", jax.nn.gelu(hidden), w["down"])
        return x + jnp.einsum("bect,becd->btd", dispatch, made * gates[..., None]), None

    def predict(params: Any, ids: jax.Array) -> jax.Array:
        return norm(jax.lax.scan(layer, params["table"][ids], params["blocks"])[0]) @ params["head"]

    def init(key: jax.Array) -> Any:
        one = {"attention": attention_shapes(shape), "router": (shape.width, experts)}
        one |= {
            "up": (experts, shape.width, shape.hidden),
            "down": (experts, shape.hidden, shape.width),
        }
        table = shape.vocabulary, shape.width
        blocks = drawn(one, stack=(shape.blocks,))
        return drawn({"table": table, "head": table[::-1]}) | {"blocks": blocks}

    return Workload(predict, init, masked_cross_entropy, *text(rows, tokens, shape.vocabulary))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "smollm2-short": partial(llama, SMOLLM2, 8, 128),
    "smollm2-long": partial(llama, SMOLLM2, 2, 512),
    "encoder-decoder": partial(encoder_decoder, Shape(6, 256, 1024, 4, 4, 4096), 8, 384),
    "convolutional": partial(convolutional, (32, 64, 128), 16, 192),
    "experts": partial(mixture_of_experts, Shape(8, 256, 1024, 4, 4, 4096), 8, 8, 256),
    "vocabulary": partial(llama, Shape(56, 256, 704, 4, 4, 128000), 8, 64, tied=False),
    "tiny": partial(llama, Shape(4, 16, 32, 2, 1, 64), 4, 8),
}
