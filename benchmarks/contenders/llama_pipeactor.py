"""The real step on pipeactor, with its default settings unless `trainer` names others."""

import os
from functools import partial

import pipeactor as pa
from benchmarks import jax_llama as model
from benchmarks.machine import peak_mib
from benchmarks.measure import Result, Settings, TrainingLog, main
from benchmarks.workloads import STAGES, masked_batch


def run(settings: Settings) -> Result:
    ids, targets = masked_batch(settings)
    whole = pa.Model(partial(model.predict, settings), init=partial(model.init, settings))
    options = {"stages": STAGES, "example": ids, "example_targets": targets, **settings.trainer}
    with pa.blocking.Trainer(whole, model.loss, model.OPTIMIZER, **options) as trainer:
        for _ in (log := TrainingLog(settings)):
            log.record(float(trainer.step(ids, targets).loss))
        pids = [os.getpid(), *(worker.pid for worker in trainer.workers)]
        return log.result(max(map(peak_mib, pids)))


if __name__ == "__main__":
    main(run)
