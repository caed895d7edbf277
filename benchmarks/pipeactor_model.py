"""The benchmark's models as pipeactor layers."""

import jax

import pipeactor as pa
from benchmarks.jax_model import block
from benchmarks.measure import Settings
from benchmarks.workloads import STAGES, block_weights


def residual_layers(settings: Settings) -> list[pa.Layer]:
    width = settings.width
    return [
        pa.Layer(block, init=lambda _key, index=index: block_weights(index, width))
        for index in range(settings.blocks)
    ]


def increment_layers() -> list[pa.Layer]:
    return [pa.Layer(lambda _, x: jax.tree.map(lambda leaf: leaf + 1, x)) for _ in range(STAGES)]
