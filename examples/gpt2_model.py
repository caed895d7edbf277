"""GPT-2 in plain JAX, as pipeactor layers that each load their own tensors from a checkpoint."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tokenizers import Tokenizer

import pipeactor as pa

DEFAULT_MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
BLOCK_PARTS = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
# The variant of GPT-2 that this file computes.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

Params = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Checkpoint:
    """A folder in the Hugging Face layout. Every stage must be able to read it."""

    folder: Path
    depth: int
    width: int
    heads: int
    max_length: int
    epsilon: float
    end_token: int | None
    weights: Any
    """What `pa.open_safetensors` gives."""

    @classmethod
    def find(cls, model: str) -> "Checkpoint":
        """`model` is a folder, or a name on the Hugging Face hub. Raises ValueError if unusable."""
        folder = Path(model).expanduser()
        folder = folder.resolve() if folder.is_dir() else download(model)
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise ValueError(f"{folder} is not a GPT-2 checkpoint: it lacks {', '.join(missing)}")
        try:
            config = dict(json.loads((folder / "config.json").read_bytes()))
            for key, value in SUPPORTED.items():
                if config.get(key, value) != value:
                    raise ValueError(f"{key} is {config[key]!r}, and only {value!r} is supported")
            sizes = [int(config[key]) for key in ("n_layer", "n_embd", "n_head", "n_positions")]
        except (KeyError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot use {folder / 'config.json'}: {problem}") from error
        epsilon = config.get("layer_norm_epsilon", 1e-5)
        try:
            weights = pa.open_safetensors(folder)
            checkpoint = cls(folder, *sizes, epsilon, config.get("eos_token_id"), weights)
            # It fails before any stage starts, and as a trace it reads nothing.
            jax.eval_shape(partial(checkpoint.load, f"h.{checkpoint.depth - 1}.ln_1.bias"))
        except (KeyError, pa.CheckpointError) as error:
            raise ValueError(f"cannot use the weights: {error}") from error
        return checkpoint

    @property
    def tokenizer(self) -> Any:
        path = self.folder / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
            # From tokenizers 1.0 on, only a compiled one encodes and decodes.
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"cannot use {path}: {error}") from error

    def load(self, name: str) -> jax.Array:
        prefixed = f"transformer.{name}"  # checkpoints come with and without the prefix
        return self.weights[prefixed if prefixed in self.weights else name].astype(jnp.float32)

    def load_affine(self, name: str) -> Params:
        return {"weight": self.load(f"{name}.weight"), "bias": self.load(f"{name}.bias")}


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # here, because the stages never need it

    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except Exception as error:  # a bad name, the network or the hub
        raise ValueError(f"{name} is not a folder, and the hub did not give it: {error}") from error


def layer_norm(model: Checkpoint, params: Params, x: jax.Array) -> jax.Array:
    normal = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=model.epsilon)
    return normal * params["weight"] + params["bias"]


def dense(params: Params, x: jax.Array) -> jax.Array:
    return x @ params["weight"] + params["bias"]


def embed(params: Params, tokens: jax.Array, start: jax.Array | int = 0) -> jax.Array:
    positions = start + jnp.arange(tokens.shape[-1])
    return params["tokens"][tokens] + params["positions"].at[positions].get(mode="clip")


def block(
    model: Checkpoint,
    params: Params,
    x: jax.Array,
    cache: Cache | None = None,
    start: jax.Array | int = 0,
) -> tuple[jax.Array, Cache]:
    """`x` is (batch, tokens, width). A cache holds the keys and values from before `start`."""
    qkv = dense(params["attn.c_attn"], layer_norm(model, params["ln_1"], x))
    qkv = qkv.reshape(*x.shape[:2], 3, model.heads, -1)
    queries, keys, values = jnp.unstack(qkv, axis=2)
    if cache is not None:
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], values, start, axis=1)
    visible = jnp.arange(keys.shape[1]) <= start + jnp.arange(x.shape[1])[:, None]
    attended = jax.nn.dot_product_attention(queries, keys, values, mask=visible[None, None])
    x = x + dense(params["attn.c_proj"], attended.reshape(x.shape))
    hidden = jax.nn.gelu(dense(params["mlp.c_fc"], layer_norm(model, params["ln_2"], x)))
    return x + dense(params["mlp.c_proj"], hidden), (keys, values)


def head(model: Checkpoint, params: Params, x: jax.Array) -> jax.Array:
    return jnp.einsum("...w,vw->...v", layer_norm(model, params["ln_f"], x), params["tokens"])


def assemble(
    model: Checkpoint, first: Callable, middle: Callable, last: Callable, state: Any = None
) -> list[pa.Layer]:
    """`init` runs in the stage that owns the layer, so no process loads the whole model."""

    def tied_embedding() -> pa.Shared:
        return pa.Shared("embedding", model.load("wte.weight"))

    def load_first(_key: jax.Array) -> Params:
        return {"tokens": tied_embedding(), "positions": model.load("wpe.weight")}

    def load_block(index: int, _key: jax.Array) -> Params:
        return {part: model.load_affine(f"h.{index}.{part}") for part in BLOCK_PARTS}

    def load_last(_key: jax.Array) -> Params:
        return {"tokens": tied_embedding(), "ln_f": model.load_affine("ln_f")}

    blocks = [
        pa.Layer(middle, init=partial(load_block, index), state=state, name=f"block {index}")
        for index in range(model.depth)
    ]
    return [
        pa.Layer(first, init=load_first, name="embedding"),
        *blocks,
        pa.Layer(last, init=load_last, name="head"),
    ]


def training_layers(model: Checkpoint) -> list[pa.Layer]:
    """From tokens (batch, length) to the logits at every position."""
    return assemble(
        model, embed, lambda params, x: block(model, params, x)[0], partial(head, model)
    )


class Span(NamedTuple):
    """A stretch of one sequence: `length` real tokens from position `start`, then padding."""

    x: Any  # tokens (1, n) on the way in, activations between layers
    start: int
    length: int


def decoding_layers(model: Checkpoint, capacity: int) -> list[pa.Layer]:
    """From a Span to the next token's logits, with room for `capacity` tokens in the KV cache."""

    def empty_cache() -> Cache:
        shape = (1, capacity, model.heads, model.width // model.heads)
        return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)

    def first(params: Params, span: Span) -> Span:
        return span._replace(x=embed(params, span.x, span.start))

    def middle(params: Params, span: Span, *, state: Cache) -> tuple[Span, Cache]:
        x, cache = block(model, params, span.x, state, span.start)
        return span._replace(x=x), cache

    def last(params: Params, span: Span) -> jax.Array:
        return head(model, params, span.x[0, span.length - 1])

    return assemble(model, first, middle, last, state=empty_cache)
