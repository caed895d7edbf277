"""The training step in one torch process: beside one JAX process, it compares the kernels alone."""

import os

import torch

from benchmarks.machine import peak_mib
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.torch_model import claim_device, task_for


def run(settings: Settings) -> Result:
    device = claim_device(0)
    task = task_for(settings)
    model = task.chunk(range(settings.blocks), first=True, last=True).to(device)
    optimizer = task.optimizer(model.parameters())
    xs, targets = (a.to(device).split(settings.rows) for a in task.batch)
    for _ in (log := TrainingLog(settings)):
        optimizer.zero_grad()
        total = torch.zeros((), device=device)
        for x, target in zip(xs, targets, strict=True):
            loss = task.loss(model(x), target) / len(xs)
            loss.backward()
            total += loss.detach()
        if task.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm, foreach=True)
        optimizer.step()
        log.record(total.item())
    return log.result(peak_mib(os.getpid()))


if __name__ == "__main__":
    main(run)
