"""Plans with edges between any chunks, and with several microbatches in one instruction."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeactor import schedules
from pipeactor.plan.instructions import Recv, Run, Send
from pipeactor.plan.lower import lower, plan_visits
from pipeactor.plan.partition import Edge, Partition
from pipeactor.plan.steps import plan_step
from pipeactor.plan.validate import validate_plan

CHAIN = Partition.of([1, 1], [0, 1])


def test_a_plan_prints_every_instruction():
    assert str(plan_step(CHAIN, "1f1b", 1)).splitlines() == [
        "stage 0",
        "  run forward of chunk 0 on [0]",
        "  send activations 0->1 of [0] to stage 1",
        "  recv gradients 1->0 of [0] from stage 1",
        "  run backward of chunk 0 on [0]",
        "stage 1",
        "  recv activations 0->1 of [0] from stage 0",
        "  run forward of chunk 1 on [0], fused with its backward",
        "  run backward of chunk 1 on [0]",
        "  send gradients 1->0 of [0] to stage 0",
    ]


@settings(max_examples=40)
@given(st.sampled_from(schedules.NAMES), st.integers(1, 4), st.integers(1, 6), st.data())
def test_any_shortcuts_give_a_sound_plan_with_one_message_per_edge(name, stages, count, data):
    places = schedules.piece_stages(name, stages)
    pairs = [(a, b) for b in range(len(places)) for a in range(-1, b)]
    partition = Partition.of([1] * len(places), places, data.draw(st.lists(st.sampled_from(pairs))))
    groups = [(2 * i, 2 * i + 1) for i in range(count)]
    plan = lower(schedules.build(name, stages, count), partition, groups)
    validate_plan(plan)
    crossing = [(a, b) for a, b in partition.edges if a >= 0 and places[a] != places[b]]
    sent = [(*i.edge, i.microbatches) for row in plan.instructions for i in row if type(i) is Send]
    assert sorted(sent) == sorted(
        (*e, g) for a, b in crossing for e in [(a, b), (b, a)] for g in groups
    )

    visits = [visit for s in range(stages) for visit in plan_visits(partition, s).values()]
    assert sorted(run.chunk for visit in visits for run in visit.runs) == list(range(len(places)))
    assert all(visit.entry == (visit.runs[0].chunk - 1, visit.runs[0].chunk) for visit in visits)
    assert {v.exit.edge for v in visits if v.exit} == {v.entry for v in visits} - {(-1, 0)}


def test_grouping_microbatches_widens_the_bubble():
    grouped = lower(schedules.build("1f1b", 2, 2), CHAIN, [(0, 1), (2, 3)])
    assert schedules.simulate(plan_step(CHAIN, "1f1b", 4)).makespan == 3 * (4 + 1)
    assert schedules.simulate(grouped).makespan == 3 * (4 + 2)
    assert schedules.simulate(grouped).peak_activations == (4, 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda row: [i for i in row if type(i) is not Send], "recv activations 0->1 .* unmatched"),
        (lambda row: [i for i in row if type(i) is not Recv], "send gradients 1->0 .* unmatched"),
        (lambda row: [*row, Send(Edge(0, 1), (0,), 1)], "send activations 0->1 .* unmatched"),
        (lambda row: [row[0], row[2], row[1], row[3]], "deadlocks: stage 0 waits for the backward"),
        (lambda row: [i for i in row if type(i) is not Run], "which no pass makes"),
    ],
)
def test_a_broken_plan_is_refused(change, words):
    plan = plan_step(CHAIN, "1f1b", 1)
    first, second = plan.instructions
    with pytest.raises(ValueError, match=words):
        validate_plan(dataclasses.replace(plan, instructions=(tuple(change(first)), second)))


def test_an_edge_must_point_forward():
    with pytest.raises(ValueError, match="from chunk 1 to chunk 0"):
        Partition.of([1, 1], [0, 1], [(1, 0)])
