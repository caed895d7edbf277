"""GPT-2 with frozen weights and a trainable low-rank adapter (LoRA) on each block's attention."""

import dataclasses
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gpt2_model import Checkpoint, Params, block, training_layers
from safetensors.numpy import save_file

import pipeactor as pa

ADAPTED = ["attn.c_attn", "attn.c_proj"]


@dataclasses.dataclass
class AdaptedWeight:
    """Stands for `weight + a @ b` in a product, so that no gradient of that size is made."""

    weight: jax.Array
    a: jax.Array
    b: jax.Array

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return x @ self.weight + x @ self.a @ self.b


def adapted_block(model: Checkpoint, params: Params, x: jax.Array) -> jax.Array:
    parts = dict(params["base"])
    for name, adapter in params["lora"].items():
        parts[name] = parts[name] | {"weight": AdaptedWeight(parts[name]["weight"], **adapter)}
    return block(model, parts, x)[0]


def init_block(load: Callable[[jax.Array], Params], rank: int, key: jax.Array) -> Params:
    """`b` starts at zero, so training starts from the pretrained model."""
    base, lora = load(key), {}
    for name, own_key in zip(ADAPTED, jax.random.split(key, len(ADAPTED)), strict=True):
        inputs, outputs = base[name]["weight"].shape
        a = jax.random.normal(own_key, (inputs, rank)) / inputs**0.5
        lora[name] = {"a": a, "b": jnp.zeros((rank, outputs))}
    return {"base": base, "lora": lora}


def lora_layers(model: Checkpoint, rank: int) -> list[pa.Layer]:
    """From tokens to logits. Each stage reads only its own weights from the model's file."""
    embedding, *blocks, head = training_layers(model)
    adapted = [
        pa.Layer(
            partial(adapted_block, model),
            init=partial(init_block, layer.init, rank),
            trainable={"base": False, "lora": True},
            name=layer.name,
        )
        for layer in blocks
    ]
    frozen = partial(dataclasses.replace, trainable=False)
    return [frozen(embedding), *adapted, frozen(head)]


def export(model: Checkpoint, params: list[Any], folder: Path) -> None:
    """Write the adapters alone, and a model in the Hugging Face layout with them merged in."""
    embedding, *blocks, head = params
    adapters = {}
    merged = {"wte.weight": embedding["tokens"], "wpe.weight": embedding["positions"]}
    merged |= {f"ln_f.{kind}": array for kind, array in head["ln_f"].items()}
    for index, own in enumerate(blocks):
        for name, part in own["base"].items():
            merged |= {f"h.{index}.{name}.{kind}": array for kind, array in part.items()}
        for name, adapter in own["lora"].items():
            adapters |= {f"h.{index}.{name}.lora_{kind}": array for kind, array in adapter.items()}
            weight = f"h.{index}.{name}.weight"
            merged[weight] = merged[weight] + adapter["a"] @ adapter["b"]
    folder.mkdir(exist_ok=True)
    for file, tensors in (("adapters.safetensors", adapters), ("model.safetensors", merged)):
        contiguous = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
        save_file(contiguous, folder / file, metadata={"format": "pt"})
    for file in ("config.json", "tokenizer.json"):
        shutil.copyfile(model.folder / file, folder / file)
