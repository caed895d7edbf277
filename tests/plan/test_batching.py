import pytest

from pipeactor.plan.batching import BatchSizes, Demand, FairQueue

SECONDS = {"long": 1.0, "short": 0.01}


def serve(queue, seconds=SECONDS.get):
    kind = queue.next_kind()
    (call,) = queue.take(kind, 1)
    queue.charge(kind, seconds(kind))
    return call


def test_short_calls_overtake_a_queue_of_long_ones():
    queue = FairQueue()
    for i in range(20):
        queue.add("long", ("long", i))
    for i in range(50):
        queue.add("short", ("short", i))
    order = [serve(queue) for _ in range(70)]
    assert order[:52] == [("long", 0), *(("short", i) for i in range(50)), ("long", 1)]


@pytest.mark.parametrize(
    ("waiting", "ratio"),
    [((2, 2), 1), ((6, 2), 3), ((500, 2), 4), ((2, 500), 1 / 4), ((50, 500), 1)],
)
def test_endless_streams_share_the_time_by_their_backlogs_up_to_a_limit(waiting, ratio):
    queue, spent = FairQueue(), dict.fromkeys(SECONDS, 0.0)
    for kind, count in zip(SECONDS, waiting, strict=True):
        for _ in range(count):
            queue.add(kind, kind)
    while sum(spent.values()) < 200:
        kind = serve(queue)
        spent[kind] += SECONDS[kind]
        queue.add(kind, kind)
    assert spent["long"] / spent["short"] == pytest.approx(ratio, rel=0.1)


def test_a_lone_short_call_waits_for_few_of_many_long_ones():
    queue = FairQueue()
    for _ in range(500):
        queue.add("long", "long")
    queue.add("short", "short")
    order = ""
    while "long" in queue.waiting:
        order += (kind := serve(queue, {"long": 1.0, "short": 0.3}.get))[0]
        if kind == "short":
            queue.add(kind, kind)
    assert max(map(len, order.split("s"))) == 3  # eight times as long as its own run, rounded up


def test_ever_new_kinds_do_not_starve_one_that_has_had_its_turn():
    queue = FairQueue()
    queue.add("long", "first")
    queue.add("long", "second")
    served = []
    for length in range(400):
        queue.add(length, length)
        served.append(serve(queue, lambda kind: SECONDS.get(kind, 0.01)))
    assert "second" in served


def test_a_batch_leaves_a_share_for_each_stage():
    load = Demand(stages=2)
    load.report(16)
    load.report(9)  # the others are between two calls
    assert load.fair_batch == 8
    for _ in range(200):
        load.report(2)
    assert load.fair_batch == 1


def measured(seconds, **options):
    sizes = BatchSizes(32, **{"pads": True} | options)
    for size, each in seconds.items():
        sizes.ready.add(size)
        for _ in range(3):
            sizes.record(size, each)
    return sizes


def test_ready_sizes_run_while_a_better_one_is_missing():
    sizes = measured({1: 0.03, 4: 0.04})
    assert (sizes.choose(7), sizes.missing(7)) == (4, 8)
    assert (sizes.choose(3), sizes.missing(3)) == (4, None)
    assert measured({1: 0.03, 4: 0.04}, pads=False).choose(3) == 1


def test_a_new_size_is_tried_and_kept_only_if_it_pays():
    sizes = measured({1: 0.4})
    assert sizes.missing(32) == 2
    sizes.ready.add(2)
    for _ in range(3):
        assert sizes.choose(32) == 2
        sizes.record(2, 0.79)
    assert (sizes.choose(32), sizes.missing(32)) == (1, None)
    for _ in range(64):
        sizes.record(1, 0.4)
    assert sizes.choose(32) == 2
    assert measured({1: 0.4, 2: 0.45}).missing(32) == 4


def test_a_size_does_not_lose_its_trial_while_another_compiles():
    sizes = measured({1: 0.1})
    sizes.ready.add(2)
    for _ in range(10):
        sizes.record(2, 0.3, disturbed=True)
    for _ in range(10):
        assert sizes.choose(2) == 2
        sizes.record(2, 0.15)


def test_a_batch_is_padded_rather_than_split_and_no_trial_splits_it():
    sizes = measured({1: 0.024, 2: 0.037, 4: 0.04, 8: 0.055})
    for _ in range(640):
        sizes.record(8, 0.055)
    assert [sizes.choose(count) for count in (5, 6, 7, 8)] == [8] * 4


def test_there_are_few_sizes():
    sizes = BatchSizes(24, pads=True)
    sizes.record(1, 1e-4)
    assert {sizes.missing(count) for count in range(2, 100)} == {2, 4, 8, 16, 24}
    sizes.most = 7
    assert sizes.missing(20) == 4
