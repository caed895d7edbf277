"""One run of the demo: resume, train, save and sample."""

import sys
from contextlib import nullcontext
from pathlib import Path

from pipeactor.api.trainer import Trainer
from pipeactor.checkpoint.format import revisions
from pipeactor.demo import model
from pipeactor.demo.training import CONTEXT, deferred_stop_signals, sample, train


async def run_demo(
    text: bytes, *, stages: int, schedule: str, microbatches: int, steps: int, folder: Path | None
) -> int:
    """Return the exit status. `folder` holds the checkpoint, if there is to be one."""
    if len(text) <= CONTEXT:
        raise ValueError(f"--text has {len(text)} bytes of text; it needs at least {CONTEXT + 1}")
    layers = model.make_layers()
    trainer = Trainer(
        layers,
        model.loss,
        model.make_optimizer(steps),
        stages=stages,
        schedule=schedule,
        microbatches=microbatches,
    )
    if folder:
        folder.mkdir(parents=True, exist_ok=True)  # a bad path should not cost a training run
    print(f"Training a transformer of {len(layers)} layers on {len(text):,} bytes of text.")
    print(f"Schedule: {schedule}. Microbatches: {microbatches}.", flush=True)

    async with trainer:
        for worker in trainer.workers:
            print(f"Stage {worker.stage}: process {worker.pid}, layers {list(worker.layers)}")
        if folder and not revisions.is_unused(folder):
            await trainer.restore(folder)
            print(f"Resumed from {folder} at step {trainer.step_count}.")
        sys.stdout.flush()
        with deferred_stop_signals() if folder else nullcontext(list[int]()) as stop_signals:
            if trainer.step_count < steps:
                await train(trainer, text, steps, stop_signals)
                if folder:
                    await trainer.save(folder)
                    print(f"Saved step {trainer.step_count} in {folder}.")
            else:
                print("Nothing is left to train: raise --steps to go on.")
        if stop_signals:
            return 128 + stop_signals[0]
        written = await sample(trainer, text)
    encoding = sys.stdout.encoding or "utf-8"
    print(f"\nA sample:\n\n{written.encode(encoding, 'replace').decode(encoding)}")
    return 0
