"""The simulation passes on the real protocol, and finds each bug that is put into it."""

import asyncio
import re
from collections import Counter

import pytest

from pipeactor.api.checkpointer import Checkpointer
from pipeactor.protocol import commit
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.runtime.stage.barrier import ShardBarrier
from pipeactor.stage.actor import Actor
from pipeactor.train.stage.transaction import StepTransaction
from pipeactor.transport.mailbox import AbortedError, Mailbox
from scripts.simulation import scenario


def test_a_seeded_sample_of_faults_breaks_nothing():
    outcomes = {seed: scenario.run(seed) for seed in range(70)}
    assert {seed: each.violations for seed, each in outcomes.items() if each.violations} == {}
    faults = sum((each.faults for each in outcomes.values()), Counter())
    assert faults.total() > 400 and sum(each.steps for each in outcomes.values()) > 80
    assert len({(kind, recovering) for kind, _, recovering in faults}) == 6 * 2


def test_a_seed_replays_exactly():
    first, other, again = map(scenario.run, (3, 4, 3))
    assert first == again and first.digest != other.digest


def test_a_hang_is_reported_even_if_closing_hangs_too(monkeypatch):
    async def never(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(Checkpointer, "saved", never)
    assert set(scenario.run(0, faults=0).violations) == {"a hang"}


def only_rank_0_reports_a_failure(patch):
    participate = commit.participate

    def quiet(comm, id, transaction, on_error):
        participate(
            comm, id, transaction, lambda e: on_error(e) and None if comm.rank else on_error(e)
        )

    patch.setattr(commit, "participate", quiet)


def a_rank_that_has_failed_ignores_the_commit(patch):
    prepare, apply = StepTransaction.prepare, StepTransaction.commit

    def prepare_alone(self):
        try:
            return prepare(self)
        except Exception as error:
            if not self.session.replica or "after the optimizer's exchange" not in str(error):
                raise
            return commit.Prepared()

    patch.setattr(StepTransaction, "prepare", prepare_alone)
    patch.setattr(StepTransaction, "commit", lambda s: apply(s) if s._pending else s.abort())


def unscoped(patch, *, abort_drops_leftovers):
    put, poll, abort = Mailbox.put, Mailbox.poll, Mailbox.abort

    def put_unscoped(self, key, content):
        if not (abort_drops_leftovers and key.scope in self.aborted):
            put(self, key._replace(scope=min(key.scope, -1)), content)

    def poll_unscoped(self, key, wake):
        if key.scope in self.aborted:
            raise AbortedError
        return poll(self, key._replace(scope=min(key.scope, -1)), wake)

    def abort_all(self, scope):
        self._queues = {key: q for key, q in self._queues.items() if "decision" in str(key.tag)}
        abort(self, scope)

    patch.setattr(Mailbox, "put", put_unscoped)
    patch.setattr(Mailbox, "poll", poll_unscoped)
    if abort_drops_leftovers:
        patch.setattr(Mailbox, "abort", abort_all)


def tags_carry_no_step(patch):
    unscoped(patch, abort_drops_leftovers=False)


def a_past_generations_message_gets_through(patch):
    """It takes both: with a step in its tag, such a message would do no harm."""
    unscoped(patch, abort_drops_leftovers=True)
    on_message = Actor.on_message

    def unchecked(self, message):
        if self.session is not None and type(message.record).__name__ == "Data":
            message = message._replace(generation=self.session.comm.generation)
        on_message(self, message)

    patch.setattr(Actor, "on_message", unchecked)


def survivors_keep_their_optimizer_state(patch):
    load = Deployment.load
    patch.setattr(Deployment, "load", lambda self, ranks, recovering=False: load(self, ranks))


def a_shard_fails_a_call_that_another_has_yet_to_get(patch):
    patch.setattr(ShardBarrier, "arrive", lambda self: None)


@pytest.mark.parametrize(
    ("bug", "symptom", "first"),
    [
        (only_rank_0_reports_a_failure, "a hang", 3),
        (a_rank_that_has_failed_ignores_the_commit, "on the weights|has \\(", 267),
        (tags_carry_no_step, "was taken for", 17),
        (a_past_generations_message_gets_through, "was taken for|was sent", 94),
        (survivors_keep_their_optimizer_state, "two optimizer states", 0),
        (a_shard_fails_a_call_that_another_has_yet_to_get, "a hang|different programs", 373),
    ],
)
def test_it_finds_a_bug_that_is_put_back(bug, symptom, first, monkeypatch):
    """The search begins at the seed that found it last, which a new protocol may change."""
    bug(monkeypatch)
    for seed in range(first, first + 1000):
        if any(re.search(symptom, each) for each in scenario.run(seed).violations):
            print("found by seed", seed)
            return
    pytest.fail("no seed found it")
