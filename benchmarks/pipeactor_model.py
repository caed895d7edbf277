"""The benchmark's models as pipeactor layers."""

import jax

import pipeactor as pa
from benchmarks import jax_transformer
from benchmarks.jax_model import block
from benchmarks.measure import Settings
from benchmarks.workloads import STAGES, block_weights


def residual_layers(settings: Settings) -> list[pa.Layer]:
    width = settings.width
    return [
        pa.Layer(block, init=lambda _key, index=index: block_weights(index, width))
        for index in range(settings.blocks)
    ]


def transformer_layers(settings: Settings) -> list[pa.Layer]:
    params = jax_transformer.initial_params(settings)
    table = pa.Shared("table", params["table"])
    return [
        pa.Layer(jax_transformer.embed, {"table": table, "positions": params["positions"]}),
        *(pa.Layer(jax_transformer.block, weights) for weights in params["blocks"]),
        pa.Layer(jax_transformer.head, {"table": table, "norm": params["norm"]}),
    ]


def increment_layers() -> list[pa.Layer]:
    return [pa.Layer(lambda _, x: jax.tree.map(lambda leaf: leaf + 1, x)) for _ in range(STAGES)]
