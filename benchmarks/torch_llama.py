"""The real step's model in torch, with its fused attention and its fused AdamW."""

import json
import subprocess
import sys
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import workloads
from benchmarks.measure import Settings

_IGNORED = -100


def _norm(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=workloads.NORM_EPSILON)


def _rotated(x: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    rates = 1e5 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, settings: Settings, weights: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.remat, self.head_width = settings.remat, settings.width // settings.heads
        self.weights = nn.ParameterDict({name: torch.tensor(w) for name, w in weights.items()})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (
            checkpoint(self._apply_to, x, use_reentrant=False) if self.remat else self._apply_to(x)
        )

    def _apply_to(self, x: torch.Tensor) -> torch.Tensor:
        w = {name: weight.to(x.dtype) for name, weight in self.weights.items()}
        h = _norm(x) * (1 + w["scale"][0])
        q, k, v = ((h @ w[n]).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for n in "qkv")
        attended = F.scaled_dot_product_attention(
            _rotated(q), _rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + attended.transpose(1, 2).flatten(2) @ w["o"]
        h = _norm(x) * (1 + w["scale"][1])
        return x + (F.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


class Table(nn.Module):
    """The embedding if it is given a `dtype`, and else the head."""

    def __init__(self, table: nn.Parameter, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.table, self.dtype = table, dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.dtype:
            return F.embedding(x, self.table).to(self.dtype)
        return F.linear(_norm(x), self.table.to(x.dtype)).float()


class Llama:
    """What a contender needs to train it. Its weights are those that JAX draws."""

    clip_norm = workloads.CLIP_NORM

    def __init__(self, settings: Settings) -> None:
        self.settings, path = settings, f"{settings.scratch}/weights-{settings.rank}.npz"
        arguments = "benchmarks.jax_llama", json.dumps(vars(settings)), path
        subprocess.run([sys.executable, "-m", *arguments], check=True)
        self.file = np.load(path)
        self.tied = nn.Parameter(torch.tensor(self.file["table"]))
        ids, (tokens, mask) = workloads.masked_batch(settings)
        self.batch = [torch.from_numpy(a).long() for a in (ids, np.where(mask, tokens, _IGNORED))]
        self.tokens_per_microbatch = mask.sum() / settings.microbatches

    def chunk(self, blocks: range, first: bool, last: bool) -> nn.Module:
        stacked = {name: self.file[name] for name in self.file if name != "table"}
        return nn.Sequential(
            *([Table(self.tied, getattr(torch, self.settings.dtype))] if first else []),
            *(Block(self.settings, {n: w[i] for n, w in stacked.items()}) for i in blocks),
            *([Table(self.tied)] if last else []),
        )

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Its mean over the microbatches is the whole batch's masked mean."""
        total = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=_IGNORED, reduction="sum"
        )
        return total / self.tokens_per_microbatch

    def optimizer(self, weights: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        rate, decay = workloads.LLAMA_LEARNING_RATE, workloads.WEIGHT_DECAY
        return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)
