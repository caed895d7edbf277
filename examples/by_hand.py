"""Use stages that you start yourself, as a cluster's scheduler would.

Run these three commands in any order, each in a terminal of its own:

    python examples/by_hand.py
    python -m pipeactor.stage --rank 0
    python -m pipeactor.stage --rank 1

For several hosts, give this program an address that they can reach, give the stages the same one
as `--coordinator HOST:PORT`, and set the same PIPEACTOR_TOKEN for all. The layers' code is sent
to the stages, which need only pipeactor installed. They exit when the pipeline closes.
"""

import argparse
import asyncio

import numpy as np

import pipeactor as pa


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", nargs="?", default="127.0.0.1:7700", help="where to listen")
    address = parser.parse_args().address

    layers = [
        pa.Layer(lambda scale, x: scale * x, np.float32(10)),
        pa.Layer(lambda offset, x: x + offset, np.float32(1)),
    ]
    print(f"waiting for ranks 0 and 1 at {address}", flush=True)
    async with pa.Pipeline(layers, stages=2, launcher=pa.External(address)) as pipe:
        for worker in pipe.workers:
            print(f"rank {worker.rank} is process {worker.pid} on {worker.host}")
        y = await pipe(np.arange(4, dtype=np.float32))
        print("10 * [0, 1, 2, 3] + 1 =", y.tolist())


if __name__ == "__main__":
    asyncio.run(main())
