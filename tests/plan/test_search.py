"""The planner's search, on profiles that are written by hand."""

import itertools
import random

import pytest

from pipeactor.plan.profile import ChunkProfile, Device, ModelProfile, RematBlock, Weight
from pipeactor.plan.search import choose
from pipeactor.plan.strategy import PlanRequest

GIB = 1 << 30


def model(sizes, rows=32, **changes):
    """Each layer has that many GiB of weights, and of activations for a row."""

    def part(i, size):
        flops, saved = 1e12 * size * rows, GIB * size * rows
        block = RematBlock((i,), 0.95 * saved, saved, flops, 0, 0)
        work = {"flops": flops, "backward_flops": 2 * flops, "weight_flops": flops}
        found = ChunkProfile(**work, saved_bytes=saved, deferred_bytes=saved / 2, blocks=(block,))
        return found._replace(**changes)

    weights = (Weight(GIB * n, GIB * n, 2 * GIB * n, (i,)) for i, n in enumerate(sizes))
    return ModelProfile(tuple(itertools.starmap(part, enumerate(sizes))), (*weights,), rows, True)


def devices(*budgets, speeds=None):
    return [Device(GIB * n, s, "gpu") for n, s in zip(budgets, speeds or [1] * 16, strict=False)]


@pytest.mark.parametrize("seed", range(6))
def test_no_cut_or_count_by_hand_is_much_faster(seed):
    rng = random.Random(seed)
    profile = model([rng.uniform(0.5, 2) for _ in range(7)], rows=8)
    stages = devices(*(rng.uniform(19, 30) for _ in range(3)), speeds=[1, rng.uniform(0.5, 1), 1])
    chosen, by_hand = choose(profile, stages, PlanRequest(8)), []
    for (a, b), count in itertools.product(itertools.combinations(range(1, 7), 2), (2, 4, 8)):
        fixed = {"counts": (a, b - a, 7 - b), "chunk_stages": (0, 1, 2), "microbatches": count}
        by_hand.append(choose(profile, stages, PlanRequest(8, schedule="1f1b", **fixed)))
    assert chosen.fits and chosen == choose(profile, stages, PlanRequest(8))
    assert chosen.seconds <= 1.1 * min(each.seconds for each in by_hand if each.fits)


def test_less_memory_never_gives_a_plan_that_does_not_fit_until_the_least_is_reached():
    profile, request = model([1] * 16), PlanRequest(32)
    least = choose(profile, devices(*[1] * 4), request)
    assert not least.fits
    plans = [choose(profile, devices(*[n] * 4), request) for n in (least.peak / GIB, 24, 28, 80)]
    assert all(plan.fits for plan in plans) and plans[0].seconds > 1.2 * plans[-1].seconds
    assert [stage.recomputed for stage in plans[-1].stages] == [0] * 4


def test_v_half_is_chosen_where_it_saves_recomputing():
    profile, stages = model([1] * 32, 64, deferred_bytes=0), devices(*[38] * 8)
    plan = choose(profile, stages, PlanRequest(64))
    assert plan.schedule == "v-half" and max(stage.recomputed for stage in plan.stages) == 0
    assert choose(profile, stages, PlanRequest(64, schedule="1f1b")).stages[0].recomputed > 0


def test_what_draws_for_each_microbatch_keeps_eight_unless_they_do_not_fit():
    def count(budget, draws):
        profile = model([1] * 8, counts_microbatches=draws)
        return choose(
            profile, devices(*[budget] * 4), PlanRequest(32, schedule="1f1b")
        ).microbatches

    assert [count(100, False), count(100, True)] == [32, 8] and count(13, True) > 8


def test_stacking_weighs_the_bubble_and_keeps_to_the_budget():
    def stack(flops=1e9, saved=1000, budget=1, rows=16):
        part = ChunkProfile(flops, backward_flops=2 * flops, operations=40, saved_bytes=saved)
        request = PlanRequest(rows, microbatches=rows, schedule="1f1b", may_stack=True)
        return choose(
            ModelProfile((part, part), (), 1, True), devices(budget, budget), request
        ).stack

    assert stack() >= 4 and stack(rows=9) in (3, 9)
    assert stack(flops=1e13) == 1
    assert [stack(saved=GIB / n) for n in (3, 5)] == [1, 2]


def test_a_cpu_takes_smaller_microbatches_only_if_that_keeps_more_in_its_cache():
    def count(scratch):
        part = ChunkProfile(1e9, backward_flops=2e9, read_bytes=1e7, scratch_bytes=scratch)
        stages = [Device()] * 2
        request = PlanRequest(16, schedule="1f1b")
        return choose(ModelProfile((part, part), (), 1, True), stages, request).microbatches

    assert count(1 << 20) < count(8 << 20) == 16
