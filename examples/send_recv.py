"""Write the ranks' program yourself: three processes pass batches along with send and recv.

python examples/send_recv.py
"""

import asyncio

import jax.numpy as jnp

import pipeactor as pa

BATCHES = 4


async def rank_program(group: pa.Group) -> list[tuple[str, int]]:
    """The first rank makes batches, the middle one squares them and the last sums them."""
    sums = []
    for number in range(1, BATCHES + 1):
        if group.is_first:
            # Any pytree will do, and its shapes may change from one message to the next.
            await group.send({"name": f"1 to {number}", "x": jnp.arange(1, number + 1)}, group.next)
            continue
        batch = await group.recv(group.prev)
        if group.is_last:
            sums.append((batch["name"], int(batch["x"].sum())))
        else:
            await group.send(batch | {"x": batch["x"] ** 2}, group.next)
    return sums


async def main() -> None:
    by_rank = await pa.spawn(rank_program, pa.Topology(stages=3))
    for name, total in by_rank[-1]:
        print(f"the squares of {name} add up to {total}")


if __name__ == "__main__":
    asyncio.run(main())
