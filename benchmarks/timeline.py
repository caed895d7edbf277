"""Draw one real training step: `python -m benchmarks.timeline FILE.svg`."""

import asyncio
import sys

from benchmarks.insight import trainer
from benchmarks.measure import Settings
from benchmarks.workloads import batch
from scripts import privileges

WORKLOAD = Settings(blocks=8, width=512, rows=128, microbatches=8)


async def draw(path: str) -> None:
    x, targets = batch(WORKLOAD)
    async with trainer(WORKLOAD) as model:
        for _ in range(3):
            await model.step(x, targets)
        async with model.trace(path):
            await model.step(x, targets)


if __name__ == "__main__":
    privileges.drop()
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(draw(sys.argv[1]))
