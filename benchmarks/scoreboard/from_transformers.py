"""PyTorch models of `transformers`, through torchax. Each computes its own loss from `labels`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import pipeactor as pa
from benchmarks.scoreboard.subject import (
    CLASSES,
    VOCABULARY,
    Architecture,
    Subject,
    classes,
    noise,
    tokens,
)

Batch = dict[str, np.ndarray]

_IGNORED = -100


def _build(class_name: str, batch: Callable[[], Batch], config: dict[str, Any]) -> Subject:
    import torch
    import torchax
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, class_name)
    net = cls(cls.config_class(**config, attn_implementation="eager")).train()
    weights, forward = torchax.extract_jax(net)
    trained = {name for name, each in net.named_parameters() if each.requires_grad}

    # The key of dropout is state, so that one process can draw the same masks.
    def fn(weights: Any, batch: Batch, *, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        key, state = jax.random.split(state)
        with torchax.default_env().override_property(prng=key):
            return forward(weights, (), batch).loss, state

    def reference(params: Any, state: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return fn(weights | {name: params[name] for name in trained}, batch, state=state)

    key = jax.random.key(0)
    model = pa.Model(fn, weights, state=key, trainable={name: name in trained for name in weights})
    params = {name: array if name in trained else None for name, array in weights.items()}
    return Subject(model, batch(), reference, params, key)


def _labels(seed: int, length: int) -> np.ndarray:
    ids, mask = tokens(seed, length)
    return np.where(mask, ids, _IGNORED)


def _text() -> Batch:
    ids, mask = tokens()
    return {"input_ids": ids, "attention_mask": mask, "labels": _labels(0, ids.shape[1])}


def _translation() -> Batch:
    return _text() | {"labels": _labels(1, 10), "decoder_input_ids": tokens(3, 10)[0]}


def _images() -> Batch:
    return {"pixel_values": noise(3, 32, 32), "labels": classes()}


def _transcription() -> Batch:
    decoded = {"labels": _labels(1, 10), "decoder_input_ids": tokens(3, 10)[0]}
    return {"input_features": noise(8, 40), **decoded}


def _spectrograms() -> Batch:
    return {"input_values": noise(32, 16), "labels": classes()}


def _row(
    name: str,
    kind: str,
    cls: str,
    batch: Callable[[], Batch],
    step: str = "one pass",
    **config: Any,
) -> Architecture:
    return Architecture(name, kind, functools.partial(_build, cls, batch, config), step)


_BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _BLOCKS | _TEXT | {"num_key_value_heads": 2, "use_cache": False}
_LABELLED = {"num_labels": CLASSES, "problem_type": "single_label_classification"}
_TWO_STACKS = _TEXT | {
    "d_model": 32,
    "decoder_start_token_id": 1,
    "use_cache": False,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
}

ARCHITECTURES = [
    _row("Llama", "decoder", "LlamaForCausalLM", _text, **_DECODER, tie_word_embeddings=True),
    _row("Qwen3", "decoder", "Qwen3ForCausalLM", _text, **_DECODER, head_dim=8),
    _row("Gemma2", "decoder", "Gemma2ForCausalLM", _text, **_DECODER, head_dim=8, sliding_window=8),
    _row("Phi3", "decoder", "Phi3ForCausalLM", _text, **_DECODER),
    _row("GPT2", "decoder", "GPT2LMHeadModel", _text, **_TEXT, n_embd=32, n_layer=3, n_head=4),
    _row("GPTNeoX", "decoder", "GPTNeoXForCausalLM", _text, **_BLOCKS, **_TEXT),
    _row("BERT", "encoder", "BertForMaskedLM", _text, **_BLOCKS, **_TEXT),
    _row("ModernBERT", "encoder", "ModernBertForMaskedLM", _text, **_BLOCKS, **_TEXT,
         cls_token_id=1, sep_token_id=2),
    _row("T5", "encoder-decoder", "T5ForConditionalGeneration", _translation, **_TEXT,
         d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, use_cache=False),
    _row("BART", "encoder-decoder", "BartForConditionalGeneration", _translation, **_TWO_STACKS),
    _row("Mixtral", "mixture of experts", "MixtralForCausalLM", _text, "two phases", **_DECODER,
         num_local_experts=4, experts_implementation="batched_mm", output_router_logits=True),
    _row("DeepseekV3", "mixture of experts", "DeepseekV3ForCausalLM", _text, **_BLOCKS, **_TEXT,
         num_key_value_heads=4, experts_implementation="batched_mm", moe_intermediate_size=16,
         n_routed_experts=4, n_group=2, topk_group=1, num_experts_per_tok=2, v_head_dim=8,
         first_k_dense_replace=1, kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4,
         qk_nope_head_dim=8),
    _row("Mamba", "state space", "MambaForCausalLM", _text, **_TEXT,
         hidden_size=32, state_size=4, num_hidden_layers=3, use_cache=False),
    _row("ViT", "vision", "ViTForImageClassification", _images, **_BLOCKS, **_LABELLED,
         image_size=32, patch_size=8),
    _row("ConvNeXt", "vision", "ConvNextForImageClassification", _images, **_LABELLED,
         num_stages=3, hidden_sizes=[8, 16, 32], depths=[1, 2, 2], patch_size=2),
    _row("Swin", "vision", "SwinForImageClassification", _images, **_LABELLED,
         image_size=32, patch_size=2, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4),
    _row("Whisper", "speech", "WhisperForConditionalGeneration", _transcription, **_TWO_STACKS,
         num_mel_bins=8, max_source_positions=20, max_target_positions=16),
    _row("AST", "speech", "ASTForAudioClassification", _spectrograms, **_BLOCKS, **_LABELLED,
         max_length=32, num_mel_bins=16, patch_size=8, frequency_stride=4, time_stride=4),
]  # fmt: skip
