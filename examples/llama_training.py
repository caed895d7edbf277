"""A Llama-family model and its loss, for training all its weights. Nothing here names a stage."""

import json
import shutil
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from llama_checkpoint import FILES, Checkpoint, read_json

import pipeactor as pa

Params = dict[str, Any]


def make_model(model: Checkpoint) -> pa.Model:
    return pa.Model(partial(predict, model), init=partial(init, model))


def init(model: Checkpoint, _key: Any = None) -> Params:
    """The pretrained weights, in float32. It is traced, so a stage reads only its own tensors."""

    def load(*parts: str) -> jax.Array:
        """Tensors joined into one."""
        return jnp.concatenate([model.weights[f"{part}.weight"] for part in parts], dtype="f4")

    def load_block(name: str) -> Params:
        return {
            "attention_norm": load(f"{name}.input_layernorm"),
            "qkv": load(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
            "out": load(f"{name}.self_attn.o_proj"),
            "mlp_norm": load(f"{name}.post_attention_layernorm"),
            "gate_up": load(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
            "down": load(f"{name}.mlp.down_proj"),
        }

    params = {
        "embedding": load("model.embed_tokens"),
        "blocks": [load_block(f"model.layers.{index}") for index in range(model.depth)],
        "norm": load("model.norm"),
    }
    # A tied head is left out, so that the embedding learns for both.
    return params if model.tied else params | {"head": load("lm_head")}


def predict(model: Checkpoint, params: Params, tokens: jax.Array) -> jax.Array:
    """From (rows, length) tokens to the logits of each one's successor."""
    x = params["embedding"][tokens]
    for weights in params["blocks"]:
        x = block(model, weights, x)
    return rms_norm(model, params["norm"], x) @ params.get("head", params["embedding"]).T


def block(model: Checkpoint, params: Params, x: jax.Array) -> jax.Array:
    """`x` is (rows, length, width)."""
    rows, length, _ = x.shape
    qkv = rms_norm(model, params["attention_norm"], x) @ params["qkv"].T
    qkv = qkv.reshape(rows, length, -1, model.head_size)
    queries, keys, values = jnp.split(qkv, [model.heads, model.heads + model.kv_heads], axis=2)
    cos, sin = rotary_table(model.head_size, model.rope_theta, length)[:, :, None]
    queries, keys = rotate(queries, cos, sin), rotate(keys, cos, sin)
    attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
    x += attended.reshape(rows, length, -1) @ params["out"].T

    gate, up = jnp.split(rms_norm(model, params["mlp_norm"], x) @ params["gate_up"].T, 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ params["down"].T


def rms_norm(model: Checkpoint, weight: jax.Array, x: jax.Array) -> jax.Array:
    return weight * (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + model.epsilon))


@cache
def rotary_table(head_size: int, theta: float, length: int) -> np.ndarray:
    """Each position's cosines and sines. XLA would compute them anew for every head."""
    rates = theta ** -np.linspace(0, 1, head_size // 2, endpoint=False)
    angles = np.outer(np.arange(length, dtype=np.float32), rates.astype(np.float32))
    return np.stack([np.cos(angles), np.sin(angles)])


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def loss(logits: jax.Array, targets: dict[str, jax.Array]) -> jax.Array:
    """The mean cross-entropy of the tokens that are not padding."""
    nll = optax.softmax_cross_entropy_with_integer_labels(logits, targets["tokens"])
    mask = targets["mask"]
    return (nll * mask).sum() / mask.sum()


def named_tensors(model: Checkpoint, params: Params) -> dict[str, jax.Array]:
    """The inverse of `init`."""
    tensors = {"model.embed_tokens": params["embedding"], "model.norm": params["norm"]}
    if not model.tied:
        tensors["lm_head"] = params["head"]
    ends = np.cumsum([model.heads, model.kv_heads]) * model.head_size
    for index, weights in enumerate(params["blocks"]):
        queries, keys, values = jnp.split(weights["qkv"], ends)
        gate, up = jnp.split(weights["gate_up"], 2)
        parts = {
            "input_layernorm": weights["attention_norm"],
            "self_attn.q_proj": queries,
            "self_attn.k_proj": keys,
            "self_attn.v_proj": values,
            "self_attn.o_proj": weights["out"],
            "post_attention_layernorm": weights["mlp_norm"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": weights["down"],
        }
        tensors |= {f"model.layers.{index}.{name}": array for name, array in parts.items()}
    return {f"{name}.weight": array for name, array in tensors.items()}


def export(model: Checkpoint, trainer: pa.blocking.Trainer, folder: Path) -> None:
    """Write the model in the Hugging Face layout, in float32."""
    trainer.save_safetensors(folder, partial(named_tensors, model))
    for path in (path for pattern in FILES for path in model.folder.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    # transformers would round the weights to the dtype that the original had.
    config = read_json(folder / "config.json") | {"dtype": "float32", "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
