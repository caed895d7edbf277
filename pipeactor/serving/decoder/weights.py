"""A decoder's parameters, from the tensors of its safetensors files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pipeactor.serving.decoder import linear
from pipeactor.serving.decoder.architecture import Architecture

DTYPES = ("float32", "bfloat16", "float16")
# Gemma 3's larger models keep their text model beside a vision tower.
_PREFIXES = (
    ("model.", "lm_head"),
    ("language_model.model.", "language_model.lm_head"),
    ("model.language_model.", "lm_head"),
    ("", "lm_head"),
)


@dataclass(frozen=True, eq=False)
class StoredWeights:
    """The model's `init`. That is traced, so each stage reads only its own tensors."""

    model: Architecture
    stored: Mapping[str, Any]
    dtype: str | None
    quantize: bool

    def __call__(self, _key: Any) -> dict[str, Any]:
        model, stored = self.model, self.stored
        found = (each for each in _PREFIXES if f"{each[0]}norm.weight" in stored)
        prefix, head = next(found, _PREFIXES[0])
        table = f"{prefix}embed_tokens"
        # As in transformers, a head that the files have is used even if it is said to be tied.
        present = [name for name in (table, head) if f"{name}.weight" in stored]
        names = present if model.is_tied and present else [table, head]
        return {
            "tables": [self._linear({name: model.vocabulary}, model.width) for name in names],
            "blocks": [self._block(f"{prefix}layers.{i}") for i in range(len(model.layers))],
            "norm": self._tensor(f"{prefix}norm.weight", model.width),
        }

    def _block(self, name: str) -> dict[str, Any]:
        model = self.model
        width, hidden = model.width, model.hidden
        queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
        projections = {  # those with the same input are joined
            "qkv": ({"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys}, width),
            "out": ({"self_attn.o": width}, queries),
            "gate_up": ({"mlp.gate": hidden, "mlp.up": hidden}, width),
            "down": ({"mlp.down": width}, hidden),
        }
        norms = {"before_attention": "input", "before_mlp": "post_attention"}
        if model.is_gemma:
            norms |= {"after_attention": "post_attention", "before_mlp": "pre_feedforward"}
            norms |= {"after_mlp": "post_feedforward"}
        block: dict[str, Any] = {
            key: self._tensor(f"{name}.{part}_layernorm.weight", width)
            for key, part in norms.items()
        }
        for key in ("q_norm", "k_norm") if model.normalizes_heads else ():
            block[key] = self._tensor(f"{name}.self_attn.{key}.weight", model.head_size)
        for key, (parts, inputs) in projections.items():
            named = {f"{name}.{part}_proj": outputs for part, outputs in parts.items()}
            block[key] = self._linear(named, inputs, key in model.biased)
        return block

    def _linear(self, parts: dict[str, int], inputs: int, is_biased: bool = False) -> linear.Linear:
        matrix = jnp.concatenate([self._tensor(f"{p}.weight", n, inputs) for p, n in parts.items()])
        made = linear.held(matrix, self.quantize)
        if is_biased:
            made["bias"] = jnp.concatenate([self._tensor(f"{p}.bias", n) for p, n in parts.items()])
        return made

    def _tensor(self, name: str, *shape: int) -> jax.Array:
        if name not in self.stored:
            raise ValueError(f"the weights lack {name}")
        if (array := self.stored[name]).shape != shape:
            raise ValueError(f"{name} is {array.shape}, but config.json implies {shape}")
        if array.dtype.name not in DTYPES:
            raise ValueError(
                f"{name} is {array.dtype}, and weights that are stored so are not read"
            )
        return array.astype(self.dtype or array.dtype)
