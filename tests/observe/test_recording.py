import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeactor.core.topology import Topology
from pipeactor.observe import bubbles, clocks
from pipeactor.observe.clocks import Reading
from pipeactor.observe.recording import Event, Recording


def test_a_clock_that_is_ahead_and_drifts_is_put_on_ours():
    def theirs(ours):
        return 1000 + 1.001 * ours

    readings = [Reading(t - 0.01, theirs(t), t + 0.01) for t in (0.0, 100.0)]
    assert clocks.to_ours([theirs(t) for t in (0, 25, 100)], readings) == pytest.approx(
        [0, 25, 100]
    )


def test_a_clock_that_may_be_ours_is_left_alone():
    assert clocks.to_ours([7.0], [Reading(1.0, 1.9, 2.0)]) == [7.0]


RANKS, SECONDS = st.integers(0, 3), st.integers(1, 50)


@given(
    st.lists(st.integers(-100, 100), min_size=4, max_size=4),
    st.lists(st.tuples(RANKS, RANKS, SECONDS, SECONDS), min_size=1, max_size=12),
)
def test_nothing_is_received_before_it_is_sent_however_wrong_the_clocks(errors, messages):
    events = []
    for serial, (sender, receiver, when, delay) in enumerate(messages):
        sent, arrived = when + errors[sender], when + delay + errors[receiver]
        about = {"serial": serial, "of": "reduction"}
        events += [
            Event(sender, "send", sent, sent, about | {"peer": receiver}),
            Event(receiver, "arrive", arrived, arrived, about | {"peer": sender}),
            Event(receiver, "update", arrived, arrived + 1, {"after": serial}),
            Event(sender, "update", sent - 1, sent, {"before": serial}),
        ]
    recording = Recording(Topology(4), range(4))
    recording.add(events)
    spans = {next(iter(span.detail.items())): span for span in recording.spans}
    assert len(recording.transfers) == len(messages)
    assert all(spans["before", i].end <= spans["after", i].start for i in range(len(messages)))


def two_stage_step(schedule, rows, extra=()):
    """Each row is a stage's (kind, microbatch, start, end, fused)."""
    step = {"request": 0, "microbatches": 2, "schedule": schedule}
    events = [
        Event(stage, kind, start, end, step | {"piece": stage, "microbatch": index} | fused)
        for stage, row in enumerate(rows)
        for kind, index, start, end, fused in row
    ]
    recording = Recording(Topology(2), (0, 1))
    recording.add([*events, *extra])
    return bubbles.compare(recording)


F, B, FUSED = "forward", "backward", {"fused": True}
FIRST = [(F, 0, 0, 1, {}), (F, 1, 1, 2, {}), (B, 0, 5, 7, {}), (B, 1, 8, 10, {})]
SECOND = [(F, 0, 2, 5, FUSED), (B, 0, 5, 5, {}), (F, 1, 5, 8, FUSED), (B, 1, 8, 8, {})]


def test_the_ideal_has_the_measured_costs_without_the_delays():
    (step,) = two_stage_step("1f1b", [FIRST, SECOND])
    assert (step.seconds, step.bubble) == pytest.approx((10, 1 - 12 / 20))
    assert (step.ideal.makespan, step.ideal.idle_fraction) == pytest.approx((9, 1 - 12 / 18))
    assert step.fused == {1}


def test_a_fused_pair_among_unfused_ones_is_shared_out_like_them():
    last = [(F, 0, 1, 2, {}), (F, 1, 2, 5, FUSED), (B, 1, 5, 5, {}), (B, 0, 5, 7, {})]
    (step,) = two_stage_step("gpipe", [FIRST, last])
    assert [span.end - span.start for span in step.ideal.spans[1]] == pytest.approx([1, 1, 2, 2])


def test_compiling_is_no_part_of_the_ideal():
    (step,) = two_stage_step("1f1b", [FIRST, SECOND], [Event(1, "compile", 2.5, 4.5, {})])
    assert sum(span.end - span.start for span in step.ideal.spans[1]) == pytest.approx(4)


def test_a_step_that_was_recorded_in_part_has_no_ideal():
    assert not two_stage_step("1f1b", [FIRST[1:], SECOND])
