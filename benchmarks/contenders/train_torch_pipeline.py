"""The training step on `torch.distributed.pipelining`. The runner starts one process per rank."""

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.torch_model import blocks, process_group
from benchmarks.workloads import LEARNING_RATE, STAGES, batch

LOOPED = [*range(STAGES), *range(STAGES)]
V_SHAPED = [*range(STAGES), *reversed(range(STAGES))]
# Each schedule, and the rank that holds each piece of the model under it.
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, list(range(STAGES))),
    "1f1b": (pipelining.Schedule1F1B, list(range(STAGES))),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, LOOPED),
    "interleaved-zb": (pipelining.ScheduleInterleavedZeroBubble, LOOPED),
    "zb-v": (pipelining.ScheduleZBVZeroBubble, V_SHAPED),
}


def train(settings: Settings, device: torch.device) -> Result:
    schedule_class, owners = SCHEDULES[settings.schedule]
    depth = settings.blocks // len(owners)
    stages = [
        pipelining.PipelineStage(
            blocks(range(piece * depth, (piece + 1) * depth), settings.width).to(device),
            piece,
            len(owners),
            device,
        )
        for piece, owner in enumerate(owners)
        if owner == settings.rank
    ]
    schedule = schedule_class(
        stages if len(stages) > 1 else stages[0],
        settings.microbatches,
        loss_fn=torch.nn.functional.mse_loss,
    )
    weights = [w for stage in stages for w in stage.submod.parameters()]
    optimizer = torch.optim.SGD(weights, LEARNING_RATE, foreach=True)
    x, targets = (torch.from_numpy(a).to(device) for a in batch(settings))
    inputs = [x] if settings.rank == owners[0] else []
    target = targets if settings.rank == owners[-1] else None

    for _ in (log := TrainingLog(settings)):
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        log.record(torch.stack(losses).mean().item() if losses else 0.0)

    # Only one rank knows the losses. Sharing them now keeps that out of the timed steps.
    shared = [log.losses]
    dist.broadcast_object_list(shared, src=owners[-1])
    [log.losses] = shared
    return log.result()


def run(settings: Settings) -> Result:
    with process_group(settings) as device:
        return train(settings, device)


if __name__ == "__main__":
    main(run)
