"""Tasks of KerasHub on the JAX backend, each with the loss that it is compiled with by default."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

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

Batch = tuple[Any, np.ndarray, np.ndarray | None]
"""The inputs, the labels and their weights, as for `fit`."""


def _build(name: str, task: str, batch: Callable[[], Batch], config: dict[str, Any]) -> Subject:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras_hub import models

    keras.utils.set_random_seed(0)
    options = {"num_classes": CLASSES} if task.endswith("Classifier") else {}
    backbone = getattr(models, f"{name}Backbone")(**config)
    net = getattr(models, name + task)(backbone=backbone, preprocessor=None, **options)

    def fn(params: Any, batch: Batch, *, state: Any, train: bool) -> tuple[Any, Any]:
        x, labels, weights = batch
        y, state, extra = net.stateless_call(params, state, x, training=train, return_losses=True)
        return net.loss(labels, y, weights) + sum(extra), state

    def reference(params: Any, state: Any, batch: Batch) -> tuple[Any, Any]:
        return fn(params, batch, state=state, train=True)

    params = [variable.value for variable in net.trainable_variables]
    state = [variable.value for variable in net.non_trainable_variables]
    return Subject(pa.Model(fn, params, state=state), batch(), reference, params, state)


def _text() -> Batch:
    ids, mask = tokens()
    return {"token_ids": ids, "padding_mask": mask}, np.roll(ids, -1, 1), mask


def _sentences() -> Batch:
    return _text()[0], classes(), None


def _decoded(encoded: dict[str, np.ndarray]) -> Batch:
    ids, mask = tokens(1, 10)
    x = {**encoded, "decoder_token_ids": ids, "decoder_padding_mask": mask}
    return x, np.roll(ids, -1, 1), mask


def _translation() -> Batch:
    return _decoded(dict(zip(("encoder_token_ids", "encoder_padding_mask"), tokens(), strict=True)))


def _transcription() -> Batch:
    audio = noise(4096, 1)
    mask = np.ones(audio.shape[:2], np.int32)
    return _decoded({"encoder_input_values": audio, "encoder_padding_mask": mask})


def _images() -> Batch:
    return noise(32, 32, 3), classes(), None


def _row(
    name: str,
    kind: str,
    task: str,
    batch: Callable[[], Batch],
    step: str = "one pass",
    **config: Any,
) -> Architecture:
    return Architecture(name, kind, functools.partial(_build, name, task, batch, config), step)


_TEXT = {"vocabulary_size": VOCABULARY, "hidden_dim": 32, "intermediate_dim": 64}
_BLOCKS = _TEXT | {"num_layers": 3, "num_heads": 4}
_GROUPED = _TEXT | {"num_layers": 3, "num_query_heads": 4, "num_key_value_heads": 2}

ARCHITECTURES = [
    _row("Gemma", "decoder", "CausalLM", _text, **_GROUPED, head_dim=8),
    _row("Mistral", "decoder", "CausalLM", _text, **_GROUPED, sliding_window=8),
    _row("Bloom", "decoder", "CausalLM", _text, **_BLOCKS),
    _row("OPT", "decoder", "CausalLM", _text, **_BLOCKS, max_sequence_length=32),
    _row("DebertaV3", "encoder", "TextClassifier", _sentences, **_BLOCKS,
         max_sequence_length=32, bucket_size=8),
    _row("T5", "encoder-decoder", "Seq2SeqLM", _translation, **_TEXT, num_layers=2, num_heads=4),
    _row("QwenMoe", "mixture of experts", "CausalLM", _text, "two phases", **_GROUPED,
         moe_intermediate_dim=32, shared_expert_intermediate_dim=32, num_experts=4, top_k=2),
    _row("GptOss", "mixture of experts", "CausalLM", _text, **_GROUPED, num_experts=4, head_dim=8),
    _row("RWKV7", "recurrent", "CausalLM", _text, vocabulary_size=VOCABULARY, hidden_size=128,
         head_size=32, num_layers=3, intermediate_dim=512,
         gate_lora=8, mv_lora=8, aaa_lora=8, decay_lora=8),
    _row("DeiT", "vision", "ImageClassifier", _images, image_shape=(32, 32, 3), patch_size=8,
         num_layers=3, num_heads=4, hidden_dim=32, intermediate_dim=64),
    _row("ResNet", "vision", "ImageClassifier", _images, "whole batch",
         input_conv_filters=[64], input_conv_kernel_sizes=[3], stackwise_num_filters=[64, 96, 128],
         stackwise_num_blocks=[2, 2, 2], stackwise_num_strides=[1, 2, 2], block_type="basic_block"),
    _row("Moonshine", "speech", "AudioToText", _transcription, **_TEXT, filter_dim=32,
         encoder_num_layers=2, decoder_num_layers=2, encoder_num_heads=4, decoder_num_heads=4),
]  # fmt: skip
