"""What tells the families of decoders apart, as read from a configuration of `transformers`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from pipeactor.serving.decoder.rope import Rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gemma3")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": jax.nn.gelu,
}
_UNIMPLEMENTED = (
    "quantization_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


class Attention(NamedTuple):
    """One layer's. A token sees itself and at most `window - 1` before it."""

    rope: Rope
    window: int | None


@dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and variants.

    Attributes:
        biased: The projections that have a bias.
        normalizes_heads: Whether each head of queries and keys has an RMS norm.
        is_gemma: Its norms add 1 to their weights, and follow attention and the MLP too. Its
            embedding is scaled by the root of the width.
    """

    layers: tuple[Attention, ...]
    vocabulary: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    epsilon: float
    scale: float
    activation: str
    biased: frozenset[str]
    normalizes_heads: bool
    is_gemma: bool
    is_tied: bool

    @classmethod
    def of(cls, whole: Any) -> Architecture:
        """Raises a ValueError that names any setting that is not implemented."""
        config = whole.get_text_config()
        family = config.model_type
        for name in _UNIMPLEMENTED:
            if value := getattr(config, name, None) or getattr(whole, name, None):
                raise ValueError(f"{name} is {value!r}, which is not implemented")
        if getattr(config, "is_heterogeneous", False) or not getattr(config, "is_causal", True):
            raise ValueError("per_layer_config and is_causal=false are not implemented")
        is_gemma = family == "gemma3_text"
        setting = "hidden_activation" if is_gemma else "hidden_act"
        if (activation := getattr(config, setting)) not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise ValueError(f"{setting} is {activation!r}, which is not one of {known}")
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(
            layers=_layers(config, size),
            vocabulary=config.vocab_size,
            width=config.hidden_size,
            hidden=config.intermediate_size,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_size=size,
            max_length=_max_length(config),
            epsilon=config.rms_norm_eps,
            scale=(config.query_pre_attn_scalar if is_gemma else size) ** -0.5,
            activation=activation,
            biased=_biased(config),
            normalizes_heads=is_gemma or family == "qwen3",
            is_gemma=is_gemma,
            is_tied=whole.tie_word_embeddings,
        )


def _layers(config: Any, head_size: int) -> tuple[Attention, ...]:
    window = None if config.model_type == "llama" else config.sliding_window
    windows = {"full_attention": None, "sliding_attention": window}
    has_kinds = config.model_type not in ("llama", "mistral")
    kinds = config.layer_types if has_kinds else ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - windows.keys():
        raise ValueError(f"layer_types has {min(unknown)!r}, which is not implemented")
    settings, length = config.rope_parameters, config.max_position_embeddings
    return tuple(
        Attention(Rope.of(settings.get(kind, settings), head_size, length), windows[kind])
        for kind in kinds
    )


def _max_length(config: Any) -> int:
    """Those who add YaRN to a configuration leave `max_position_embeddings` as it was."""
    rope, length = config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope["factor"]:
        return max(length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return length


def _biased(config: Any) -> frozenset[str]:
    if config.model_type in ("qwen2", "mistral", "ministral"):  # a Mistral with layer_types
        return frozenset(["qkv"] if config.model_type == "qwen2" else [])
    in_mlp = config.model_type == "llama" and config.mlp_bias
    return frozenset(["qkv", "out"] * config.attention_bias + ["gate_up", "down"] * in_mlp)
