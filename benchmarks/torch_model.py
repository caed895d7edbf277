"""The benchmark's models and process group, for every contender written in torch."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks import workloads
from benchmarks.machine import visible_gpus
from benchmarks.measure import Settings
from benchmarks.torch_llama import Llama
from benchmarks.torch_transformer import Transformer
from benchmarks.workloads import STAGES, block_weights


class Block(torch.nn.Module):
    def __init__(self, index: int, width: int) -> None:
        super().__init__()
        self.w1, self.w2 = (
            torch.nn.Parameter(torch.from_numpy(w).clone()) for w in block_weights(index, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(x, torch.tanh(x @ self.w1), self.w2)


class Residual:
    """What a contender needs to train the residual blocks. `Transformer` has the same parts."""

    loss = staticmethod(F.mse_loss)
    tied = clip_norm = None

    def __init__(self, settings: Settings) -> None:
        self.width = settings.width
        self.batch = [torch.from_numpy(a) for a in workloads.batch(settings)]

    def chunk(self, blocks: range, first: bool, last: bool) -> torch.nn.Module:
        return torch.nn.Sequential(*(Block(index, self.width) for index in blocks))

    def optimizer(self, weights: Iterable[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(weights, workloads.LEARNING_RATE, foreach=True)


def task_for(settings: Settings) -> Residual | Transformer | Llama:
    if workloads.is_llama(settings):
        return Llama(settings)
    return Transformer(settings) if workloads.is_transformer(settings) else Residual(settings)


def claim_device(rank: int) -> torch.device:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    if not visible_gpus():
        return torch.device("cpu")
    torch.set_float32_matmul_precision("high")  # TensorFloat-32, as JAX uses by default
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


@contextmanager
def process_group(settings: Settings) -> Iterator[torch.device]:
    """Join the other rank over gloo, or over NCCL on GPUs."""
    device = claim_device(settings.rank)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo" if device.type == "cpu" else "nccl",
        init_method=f"file://{settings.scratch}/store",
        rank=settings.rank,
        world_size=STAGES,
    )
    yield device
    dist.barrier()
    dist.destroy_process_group()
