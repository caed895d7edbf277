"""The benchmark's transformer in torch, with its fused attention and its fused AdamW."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import workloads
from benchmarks.measure import Settings


def _parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array).contiguous())


def _linear(weight: np.ndarray, bias: np.ndarray) -> nn.Module:
    layer = nn.Linear(*weight.shape, device="meta")
    layer.weight, layer.bias = _parameter(weight.T), _parameter(bias)
    return layer


def _norm(weight: np.ndarray, bias: np.ndarray) -> nn.Module:
    layer = nn.LayerNorm(weight.shape, workloads.NORM_EPSILON)
    layer.weight, layer.bias = _parameter(weight), _parameter(bias)
    return layer


class Embed(nn.Module):
    def __init__(self, table: nn.Parameter, positions: nn.Parameter) -> None:
        super().__init__()
        self.table, self.positions = table, positions

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return F.embedding(ids, self.table) + self.positions


class Decoder(nn.Module):
    def __init__(self, index: int, width: int) -> None:
        super().__init__()
        for name, pair in workloads.decoder_weights(index, width).items():
            self.add_module(name, (_norm if name.startswith("norm") else _linear)(*pair))

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norm1(h)).chunk(3, -1)
        q, k, v = (a.unflatten(-1, (workloads.HEADS, -1)).transpose(1, 2) for a in qkv)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + self.out(attended.transpose(1, 2).flatten(2))
        return h + self.down(F.gelu(self.up(self.norm2(h)), approximate="tanh"))


class Head(nn.Module):
    def __init__(self, table: nn.Parameter) -> None:
        super().__init__()
        self.table, self.norm = table, _norm(*workloads.norm_weights(table.shape[1]))

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        return F.linear(self.norm(h), self.table)


class Transformer:
    """What a contender needs to train it. All chunks in one process share the table `tied`."""

    clip_norm = None

    def __init__(self, settings: Settings) -> None:
        self.width = settings.width
        self.tied, self.positions = map(_parameter, workloads.embedding_weights(settings))
        self.batch = [torch.from_numpy(a).long() for a in workloads.token_batch(settings)]

    def chunk(self, blocks: range, first: bool, last: bool) -> nn.Module:
        return nn.Sequential(
            *([Embed(self.tied, self.positions)] if first else []),
            *(Decoder(index, self.width) for index in blocks),
            *([Head(self.tied)] if last else []),
        )

    @staticmethod
    def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def optimizer(self, weights: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        rate, decay = workloads.TRANSFORMER_LEARNING_RATE, workloads.WEIGHT_DECAY
        return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)
