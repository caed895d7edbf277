import asyncio
import gc
import math
import time
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import pipeactor as pa
from pipeactor.transport.sockets.channel import SocketChannel
from tests.support import assert_same_bits


def spawn(main, *shape):
    return pa.spawn(main, pa.Topology(*shape), pa.InProcess())


def bytes_received():
    (channel,) = [each for each in gc.get_objects() if type(each) is SocketChannel]
    return channel.bulk.pulled_bytes + channel.inline_bytes


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.quick), 3, 5])
@pytest.mark.sample("2")
async def test_results_equal_numpys_on_real_processes(size):
    def tree_of(rank):
        random = np.random.default_rng(rank)
        return {
            "large": random.normal(size=(1501, 1499)).astype(np.float32),
            "half": random.normal(size=300).astype(jnp.bfloat16),
            "ints": random.integers(-100, 100, 7, dtype=np.int8),
            "flags": random.random(9) < 0.3,
            "empty": np.zeros((0, 3), np.float32),
        }

    def small(tree):
        return {name: leaf for name, leaf in tree.items() if name != "large"}

    def digest(tree):
        return {name: leaf[::37, ::11] if name == "large" else leaf for name, leaf in tree.items()}

    async def main(group):
        tree, last = tree_of(group.rank), group.size - 1
        reduced = {}
        for op in ("sum", "mean", "min", "max"):
            before = bytes_received()
            reduced[op] = digest(await group.all_reduce(tree, op))
            moved = bytes_received() - before
            assert_same_bits(await group.all_reduce(small(tree), op), small(reduced[op]))
            assert moved < 2.3 * tree["large"].nbytes
        await group.barrier()
        gathered = [digest(t) for t in await group.all_gather(tree)]
        ragged = await group.all_gather(["x"] * group.rank)
        cast = digest(await group.broadcast(tree if group.rank == last else None, root=last))
        pieces = [tree_of(rank) for rank in range(group.size)] if group.rank == last else None
        piece = digest(await group.scatter(pieces, root=last, chunk_bytes=1_000_003))
        return reduced, gathered, ragged, cast, piece

    results = await pa.spawn(main, pa.Topology(stages=size))
    trees = [digest(tree_of(rank)) for rank in range(size)]

    def reduce(op, *leaves):
        if jnp.issubdtype(leaves[0].dtype, jnp.floating):
            return getattr(np, op)(np.array(leaves, np.float64), axis=0).astype(leaves[0].dtype)
        return getattr(np, op)(leaves, axis=0)

    for rank, (reduced, gathered, ragged, cast, piece) in enumerate(results):
        for op, tree in reduced.items():
            assert_same_bits(tree, jax.tree.map(lambda *x, op=op: reduce(op, *x), *trees))
        assert_same_bits((gathered, cast, piece), (trees, trees[-1], trees[rank]))
        assert ragged == [["x"] * other for other in range(size)]


@pytest.mark.quick
async def test_a_reduction_gives_back_the_kind_of_leaf_that_went_in():
    async def main(group):
        tree = {"jax": jnp.arange(3), "python": group.rank + 0.5, "scalar": np.float16(1)}
        total = await group.all_reduce(dict(reversed(tree.items())) if group.rank else tree)
        assert isinstance(total["jax"], jax.Array) and type(total["scalar"]) is np.float16
        with pytest.raises(OverflowError):
            await group.all_reduce(jnp.int32(2**30))
        return (
            total["python"],
            list(total["jax"].tolist()),
            await group.all_reduce(group.rank, "mean"),
        )

    assert await spawn(main, 3) == [(4.5, [0, 3, 6], 1.0)] * 3


async def test_a_sum_is_rounded_only_once():
    values = [256.0, 1.0, 1.0, 0.5]  # one at a time, bfloat16 would never get past 256
    results = await spawn(lambda group: group.all_reduce(jnp.bfloat16(values[group.rank])), 4)
    assert [Fraction(float(result)) for result in results] == [math.floor(sum(values))] * 4


async def test_collectives_on_sub_groups_run_at_the_same_time_in_any_order():
    async def main(group):
        axes = ["stages", "replicas"][:: 1 if group.rank % 2 else -1]
        values = np.full(200_000, group.rank)
        sums = await asyncio.gather(*(group.along(axis).all_reduce(values) for axis in axes))
        return {axis: int(total[-1]) for axis, total in zip(axes, sums, strict=True)}

    results = await spawn(main, 3, 2)
    assert results == [{"stages": 6 + 3 * (r % 2), "replicas": 4 * (r // 2) + 1} for r in range(6)]


async def test_mismatches_show_both_sides_to_all_and_the_group_goes_on():
    ones = np.ones(3, np.float32)
    cases = [
        (lambda g: g.barrier(), "rank 0 called all_reduce('sum'), but rank 2 called barrier"),
        (lambda g: g.all_reduce({"a": ones}, "max"), "but rank 2 called all_reduce('max')"),
        (
            lambda g: g.all_reduce({"a": np.ones(10**6, "f4")}),
            "[3] at ['a'], but rank 2 has float32[1",
        ),
        (lambda g: g.all_reduce({"a": ones.astype("i4")}), "rank 2 has int32[3] at ['a']"),
        (lambda g: g.all_reduce({"b": ones}), "rank 2 has float32[3] at ['b']"),
        (lambda g: g.all_reduce([ones]), "rank 0 has dict at the root, but rank 2 has list"),
        (lambda g: g.all_reduce({"a": "text"}), "str at ['a'] cannot be reduced"),
        (lambda g: g.all_reduce({"a": ones}, "prod"), "op must be one of"),
        (lambda g: g.all_gather(np.array([None])), "object array"),
        (lambda g: g.broadcast(1, root=3), "root must be less than 3"),
    ]

    async def main(group):
        for odd, words in cases:
            with pytest.raises(pa.PipelineError) as raised:
                await (odd(group) if group.rank == 2 else group.all_reduce({"a": ones}))
            assert words in str(raised.value)
        return await group.all_reduce(1)

    assert await spawn(main, 3) == [3] * 3


async def test_agree_raises_one_ranks_error_on_all():
    async def attempt(group, guilty, *, talks=False):
        try:
            async with group.agree():
                if group.rank in guilty:
                    raise ValueError(f"bad batch on {group.rank}")
                if talks:
                    await group.all_reduce(1)
        except pa.StageError as error:
            return error.rank, str(error.__cause__)
        return None

    async def main(group):
        outcomes = [await attempt(group, guilty) for guilty in ([], [0], [3, 1])]
        return *outcomes, await attempt(group, [2], talks=True), await group.all_reduce(1)

    expected = (None, (0, "bad batch on 0"), (1, "bad batch on 1"), (2, "bad batch on 2"), 4)
    assert await spawn(main, 4) == [expected] * 4

    async def uncaught(group):
        async with group.agree():
            assert group.rank != 2

    with pytest.raises(pa.StageError) as raised:
        await spawn(uncaught, 3)
    assert raised.value.rank == 2


async def test_scatter_gives_ragged_and_empty_pieces_and_agrees_on_bad_input():
    grid = np.arange(60.0).reshape(2, 5, 6)
    pieces = [
        {"rows": rows.transpose(0, 2, 1), "name": "n" * i, "ids": jnp.arange(i)}
        for i, rows in enumerate(np.array_split(grid, 3))
    ]

    async def main(group):
        mine = lambda value: value if group.rank == 0 else None  # noqa: E731
        for bad, chunk_bytes, error, words in [
            (pieces[:2], 8, ValueError, "each of 3 ranks, not 2"),
            (grid, 8, TypeError, "must be a list"),
            ([0, 0, np.array([None])], 8, TypeError, "object array"),
            (pieces, True, TypeError, "chunk_bytes must be an int"),
            (pieces, 0, ValueError, "chunk_bytes must be at least 1"),
        ]:
            with pytest.raises(error, match=words) as raised:
                await group.scatter(
                    mine(bad), chunk_bytes=mine(chunk_bytes) if group.is_first else 8
                )
            assert isinstance(raised.value, pa.StageError) and raised.value.rank == 0
        return [await group.scatter(mine(pieces), chunk_bytes=size) for size in (1, 13, 4096)]

    for piece, results in zip(pieces, await spawn(main, 3), strict=True):
        assert_same_bits(results, [piece] * 3)


@pytest.mark.full
async def test_scattering_256_mib_moves_only_each_ranks_piece_and_stages_little():
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    async def main(group):
        pieces = before = None
        if group.is_first:
            batch = np.arange(64 << 20, dtype=np.int32).reshape(1 << 13, -1)
            pieces = [batch[:0], batch[:, :5000], batch[:, 5000:]]
            before = psutil.Process().memory_info().rss
        piece = await group.scatter(pieces, chunk_bytes=1 << 20)
        if group.is_first:
            return peak() - before
        moved = bytes_received()
        return moved - piece.nbytes, piece.shape, int(piece[-1, -1])

    growth, second, third = await pa.spawn(main, pa.Topology(stages=3))
    assert growth < 16 << 20
    assert second[1:] == ((8192, 5000), 8191 * 8192 + 4999)
    assert third[1:] == ((8192, 3192), (64 << 20) - 1)
    assert 0 <= second[0] < 2000 and 0 <= third[0] < 2000


@pytest.mark.full
async def test_a_rank_that_is_late_is_waited_for(request):
    seconds, heartbeat = (15, 10) if request.config.getoption("--full") else (3, 1)

    async def main(group):
        if group.is_last:
            time.sleep(seconds)  # the case itself
        return await group.all_reduce(1)

    assert await pa.spawn(main, pa.Topology(stages=2), heartbeat_timeout=heartbeat) == [2, 2]


async def test_a_run_of_collectives_lets_timers_fire():
    async def main(group):
        fired = []
        asyncio.get_running_loop().call_later(0.02, fired.append, True)
        for _ in range(100_000):
            if await group.all_reduce(bool(fired), "min"):
                return True
        return False

    assert await spawn(main, 2) == [True, True]
