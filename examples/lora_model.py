"""GPT-2 with frozen weights and a trainable low-rank adapter (LoRA) on each block's attention."""

import dataclasses
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from gpt2_model import Checkpoint, Params, block, training_layers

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


def adapters(params: list[Any]) -> dict[str, jax.Array]:
    return {
        f"h.{index}.{name}.lora_{kind}": array
        for index, own in enumerate(params[1:-1])
        for name, adapter in own["lora"].items()
        for kind, array in adapter.items()
    }


def merged(params: list[Any]) -> dict[str, jax.Array]:
    """GPT-2's own tensors, with the adapters added to them."""
    embedding, *blocks, head = params
    tensors = {"wte.weight": embedding["tokens"], "wpe.weight": embedding["positions"]}
    tensors |= {f"ln_f.{kind}": array for kind, array in head["ln_f"].items()}
    for index, own in enumerate(blocks):
        for name, part in own["base"].items():
            tensors |= {f"h.{index}.{name}.{kind}": array for kind, array in part.items()}
        for name, adapter in own["lora"].items():
            tensors[f"h.{index}.{name}.weight"] += adapter["a"] @ adapter["b"]
    return tensors


def export(model: Checkpoint, trainer: pa.blocking.Trainer, folder: Path) -> None:
    """Write the adapters alone, and a model in the Hugging Face layout with them merged in."""
    trainer.save_safetensors(folder / "adapters.safetensors", adapters)
    trainer.save_safetensors(folder, merged)
    for file in ("config.json", "tokenizer.json"):
        shutil.copyfile(model.folder / file, folder / file)
