"""Flax NNX modules of Tunix and of mamba2-jax, given to pipeactor as they are."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import pipeactor as pa
from benchmarks.scoreboard.subject import VOCABULARY, Architecture, Subject, tokens


def _subject(fn: Callable[[Any, Any], Any], net: Any, batch: Any) -> Subject:
    from flax import nnx

    graph, params, rest = nnx.split(net, nnx.Param, ...)

    def reference(params: Any, _: None, batch: Any) -> tuple[Any, None]:
        return fn(nnx.merge(graph, params, rest), batch), None

    return Subject(pa.Model(fn, net), batch, reference, params)


def _tunix(class_name: str, config: dict[str, Any]) -> Subject:
    from flax import nnx
    from tunix.sft import peft_trainer, utils

    module = importlib.import_module(f"tunix.models.{class_name.lower()}.model")
    net = getattr(module, class_name)(module.ModelConfig(**config), rngs=nnx.Rngs(0))
    # Some of its weights begin as zeros, until a checkpoint is loaded.
    random = np.random.default_rng(0)
    for _, param in nnx.to_flat_state(nnx.state(net, nnx.Param)):
        param[...] += random.normal(0, 0.05, param.shape).astype(param.dtype)

    def fn(net: Any, batch: tuple[Any, Any]) -> Any:
        ids, mask = batch
        places, causal = utils.build_positions_from_mask(mask), utils.make_causal_attn_mask(mask)
        return peft_trainer._default_loss_fn(net, ids, mask, places, causal).primary_loss.compute()

    ids, mask = tokens()
    return _subject(fn, net, (ids, mask.astype(bool)))


def _mamba2() -> Subject:
    from flax import nnx
    from mamba2_jax import Mamba2Config, Mamba2ForCausalLM

    sizes = {"hidden_size": 32, "state_size": 8, "head_dim": 8, "chunk_size": 4}
    config = Mamba2Config(vocab_size=VOCABULARY, num_hidden_layers=3, **sizes)
    net = Mamba2ForCausalLM(config, rngs=nnx.Rngs(0))
    return _subject(lambda net, ids: net(ids, labels=ids)["loss"], net, tokens()[0])


def _row(name: str, kind: str, class_name: str, **config: Any) -> Architecture:
    sizes = {"num_layers": 3, "embed_dim": 32, "hidden_dim": 64, "head_dim": 8}
    config |= sizes | {"num_heads": 4, "num_kv_heads": 2}
    return Architecture(name, kind, functools.partial(_tunix, class_name, config))


_LLAMA = {"vocab_size": VOCABULARY, "rope_theta": 10_000, "norm_eps": 1e-6}

TUNIX = [
    _row("Llama3", "decoder", "Llama3", **_LLAMA),
    _row("Gemma3", "decoder", "Gemma3", num_embed=VOCABULARY, sliding_window_size=8,
         param_dtype=jnp.float32),
    _row("Qwen3Moe", "mixture of experts", "Qwen3", **_LLAMA, num_experts=4, num_experts_per_tok=2),
]  # fmt: skip
MAMBA2_JAX = [Architecture("Mamba2", "state space", _mamba2)]
