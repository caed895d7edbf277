"""A reduce-scatter of gradients among replicas, which stays on their devices.

Sending never waits, and nothing is taken until all ranks have agreed that their passes went well.
So a bucket travels while the backward pass goes on, and a failure leaves nobody waiting for one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from pipeactor.compute.replica_slices import ReplicaSlice, ReplicaSlicePrograms
from pipeactor.compute.weights import Weights
from pipeactor.transport.collectives.team import Team, complete

Place = tuple[int, int]
"""A slot, and the number of one of its slices."""


class ReplicaSliceExchange:
    """Moves the `replica_slices` of a stage's leaves, which are by slot, between its replicas."""

    def __init__(
        self,
        replica_slices: Mapping[int, Sequence[ReplicaSlice]],
        weights: Weights,
        programs: ReplicaSlicePrograms,
    ) -> None:
        self.replica_slices, self.weights, self.programs = replica_slices, weights, programs

    def places(self, replica: int, slots: Iterable[int] | None = None) -> list[Place]:
        return [
            (slot, number)
            for slot in (self.replica_slices if slots is None else slots)
            for number, replica_slice in enumerate(self.replica_slices[slot])
            if replica_slice.replica == replica
        ]

    def take(self, arrays: Any, places: Iterable[Place]) -> dict[Place, Any]:
        """Those slices of `arrays`, which are by slot."""
        return {
            (s, n): self.programs.take(arrays[s], self.replica_slices[s][n].span) for s, n in places
        }

    def send(self, team: Team, peer: int, tag: Any, parts: Mapping[Place, Any]) -> None:
        # They are next overwritten at a commit, which the receiver votes for once it has them.
        complete(team.send(parts, peer, tag, borrow=True, whole=False))

    def receive(self, team: Team, peer: int, tag: Any, count: int) -> dict[Place, Any]:
        """That many parts, in however many messages they come."""
        parts: dict[Place, Any] = {}
        while len(parts) < count:
            for place, part in complete(team.recv(peer, tag)).items():
                parts[place] = self.weights.placement.move(part, self.weights.shardings[place[0]])
        return parts

    def all_gather(self, team: Team, tag: Any, ours: Mapping[Place, Any], into: Any) -> None:
        """Put whole leaves, made of every replica's slices, into a container that is by slot."""
        parts = dict(ours)
        for peer in team.others() if ours else ():
            self.send(team, peer, tag, ours)
        for peer in team.others():
            parts |= self.receive(team, peer, tag, len(self.places(peer)))
        for slot, own in self.replica_slices.items():
            into[slot] = self.programs.join(own, [parts.pop((slot, n)) for n in range(len(own))])


class GradientSum:
    """The sum of one run of a step's passes. `accumulators` are the rank's own, by slot."""

    def __init__(
        self, exchange: ReplicaSliceExchange, team: Team, accumulators: dict[int, Any]
    ) -> None:
        self._exchange, self._team, self._accumulators = exchange, team, accumulators
        self._unsent, self._tag = dict.fromkeys(exchange.replica_slices), team.new_tag()

    def bucket(self, slots: Collection[int]) -> dict[int, dict[Place, Any]]:
        """By replica, its slices of those accumulators, which must be final. `send` takes it."""
        exchange, slots = self._exchange, [slot for slot in slots if slot in self._unsent]
        for slot in slots:
            del self._unsent[slot]
        return {
            peer: exchange.take(self._accumulators, places)
            for peer in self._team.others()
            if (places := exchange.places(peer, slots))
        }

    def send(self, bucket: Mapping[int, Mapping[Place, Any]]) -> None:
        for peer, parts in bucket.items():
            self._exchange.send(self._team, peer, self._tag, parts)

    def finish(self) -> dict[Place, Any]:
        """The totals of this replica's slices, added in the replicas' order.

        It takes the accumulators out of their container, to make room.
        """
        exchange, team = self._exchange, self._team
        self.send(self.bucket(list(self._unsent)))
        places = exchange.places(team.rank)
        parts = {team.rank: exchange.take(self._accumulators, places)}
        for slot in exchange.replica_slices:
            del self._accumulators[slot]
        for peer in team.others():
            parts[peer] = exchange.receive(team, peer, self._tag, len(places))
        return {
            place: exchange.programs.combine(
                [parts[replica].pop(place) for replica in range(team.size)],
                exchange.weights.infos[place[0]].takes_maximum,
            )
            for place in places
        }
