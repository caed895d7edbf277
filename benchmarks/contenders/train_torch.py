"""The training step in one torch process: beside one JAX process, it compares the kernels alone."""

import torch

from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.torch_model import blocks, claim_device
from benchmarks.workloads import LEARNING_RATE, batch


def run(settings: Settings) -> Result:
    device = claim_device(0)
    model = blocks(range(settings.blocks), settings.width).to(device)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, foreach=True)
    xs, targets = (torch.from_numpy(a).to(device).split(settings.rows) for a in batch(settings))
    for _ in (log := TrainingLog(settings)):
        optimizer.zero_grad()
        total = torch.zeros((), device=device)
        for x, target in zip(xs, targets, strict=True):
            loss = torch.nn.functional.mse_loss(model(x), target) / len(xs)
            loss.backward()
            total += loss.detach()
        optimizer.step()
        log.record(total.item())
    return log.result()


if __name__ == "__main__":
    main(run)
