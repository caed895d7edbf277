"""The training step on `torch.distributed.pipelining`. The runner starts one process per rank."""

import os

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from benchmarks.machine import peak_mib
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.torch_model import process_group, task_for
from benchmarks.workloads import CHUNK_STAGES, chunk_blocks

SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "interleaved-zb": pipelining.ScheduleInterleavedZeroBubble,
    "zb-v": pipelining.ScheduleZBVZeroBubble,
}


def train(settings: Settings, device: torch.device) -> Result:
    schedule_class, owners = SCHEDULES[settings.schedule], CHUNK_STAGES[settings.schedule]
    task, count = task_for(settings), len(owners)
    stages = [
        pipelining.PipelineStage(
            task.chunk(blocks, first=chunk == 0, last=chunk == count - 1).to(device),
            chunk,
            count,
            device,
        )
        for chunk, blocks in enumerate(chunk_blocks(settings))
        if owners[chunk] == settings.rank
    ]
    schedule = schedule_class(
        stages if len(stages) > 1 else stages[0],
        settings.microbatches,
        loss_fn=lambda y, target: task.loss(y, target) / settings.microbatches,
        scale_grads=False,  # it would scale a tied weight once for each of its chunks
    )
    weights = list(torch.nn.ModuleList(stage.submod for stage in stages).parameters())
    optimizer = task.optimizer(weights)
    x, targets = (a.to(device) for a in task.batch)
    inputs = [x] if settings.rank == owners[0] else []
    target = targets if settings.rank == owners[-1] else None

    for _ in (log := TrainingLog(settings)):
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
        if task.tied is not None and owners[0] != owners[-1]:
            dist.all_reduce(task.tied.grad)
        if task.clip_norm:
            counted = [w.grad for w in weights if w is not task.tied or settings.rank == owners[0]]
            dist.all_reduce(square := torch.nn.utils.get_total_norm(counted, foreach=True) ** 2)
            torch.nn.utils.clip_grads_with_norm_(weights, task.clip_norm, square.sqrt(), True)
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        log.record(torch.stack(losses).sum().item() if losses else 0.0)

    # Only one rank knows the losses. Sharing them now keeps that out of the timed steps.
    shared = [log.losses]
    dist.broadcast_object_list(shared, src=owners[-1])
    [log.losses] = shared
    dist.all_reduce(peak := torch.tensor(peak_mib(os.getpid()), device=device), dist.ReduceOp.MAX)
    return log.result(peak.item())


def run(settings: Settings) -> Result:
    with process_group(settings) as device:
        return train(settings, device)


if __name__ == "__main__":
    main(run)
