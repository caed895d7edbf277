"""The controller, with events made by hand."""

from collections import Counter

import pytest

import pipeactor as pa
from pipeactor.core.failure import Failure
from pipeactor.protocol import events as e
from pipeactor.protocol import messages as m
from pipeactor.protocol.controller import Controller, State
from pipeactor.protocol.roster import versions
from pipeactor.transport.codec.wire import Message


def running(topology, restarts=0):
    controller = Controller(topology, generation=0)
    for rank in range(topology.size):
        controller.handle(Message(rank, 0, m.Hello(rank, versions(), "", "", "host", rank)))
    controller.handle(e.Ready(restarts))
    return controller


def begin(controller, id=1, **options):
    messages = [
        e.Outgoing(rank, m.Step(id, "step", 0, 0, [])) for rank in controller.roster.members
    ]
    return controller.handle(e.Request(id, e.Mode.TRANSACTION, messages, **options))


def sent(commands):
    return Counter(each.record for each in commands if type(each) is e.Outgoing)


def test_a_step_takes_two_messages_to_each_rank_and_commits_with_the_last_vote():
    controller = running(pa.Topology(4, 4))
    assert len(begin(controller)) == 16
    *early, last = [controller.handle(Message(rank, 0, m.Done(1))) for rank in range(16)]
    assert not any(early)
    assert sent(last) == {m.Decision(1, True): 16} and last[-1].committed


@pytest.mark.parametrize(
    ("event", "error"),
    [
        (e.Cancelled(1), None),
        (Message(1, 0, m.Failed(1, Failure.of(KeyError(), 1, pa.Topology(2)))), pa.StageError),
    ],
)
def test_an_abort_goes_out_at_once_and_the_decision_after_all_votes(event, error):
    controller = running(pa.Topology(2))
    begin(controller)
    assert sent(controller.handle(event)) == {m.Abort(1): 2}
    votes = [controller.handle(Message(rank, 0, m.Done(1))) for rank in (1, 0)]
    assert not votes[0] and sent(votes[1]) == {m.Decision(1, False): 2}
    assert type(votes[1][-1].error) is (error or type(None))


def test_ranks_lost_together_share_a_restart_and_the_next_loss_is_final():
    controller, error = running(pa.Topology(3, 1, 2), restarts=1), pa.StageLost("gone", rank=0)
    begin(controller)
    assert controller.handle(e.RankLost(0, "why")) == [e.Diagnose(0, "why")]
    assert controller.handle(e.RankLost(5, "why")) == []
    recover, finish = controller.handle(e.Diagnosed(error))
    assert (recover.ranks, type(finish.error)) == ([0, 1, 4, 5], pa.StageLost)

    assert type(begin(controller, 2)[0].error) is pa.StageLost
    assert len(begin(controller, 3, by_recovery=True)) == 2
    assert not any(controller.handle(Message(rank, 0, m.Done(3))) for rank in (2, 3))  # too old
    controller.handle(e.RankLost(2, "why"))
    (finish,) = controller.handle(e.Diagnosed(error))
    assert (finish.id, finish.committed, controller.state) == (3, False, State.FAILED)
