"""Lowering a schedule to a plan, in which every message is an instruction of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from pipeactor.core.topology import CALLER
from pipeactor.plan.instructions import Instruction, Plan, Recv, Run, Send, Visit
from pipeactor.plan.partition import Edge, Partition
from pipeactor.plan.schedules.actions import Action, Kind, Schedule

Groups = Sequence[tuple[int, ...]]


def lower(
    schedule: Schedule, partition: Partition | None = None, groups: Groups | None = None
) -> Plan:
    """The plan of a schedule, by default for a chain of chunks.

    With `groups`, the schedule's microbatch i stands for all the microbatches in `groups[i]`.
    """
    partition = partition or Partition.of([1] * schedule.pieces, schedule.piece_stages)
    groups = groups or [(index,) for index in range(schedule.microbatches)]
    edges = {
        (k, chunk): _edges(partition, k, chunk) for k in Kind for chunk in range(schedule.pieces)
    }

    def row(actions: Sequence[Action]) -> Iterator[Instruction]:
        for action, following in itertools.zip_longest(actions, actions[1:]):
            kind, chunk, index = action
            reads, writes = edges[kind, chunk]
            fuses = (
                kind is Kind.FORWARD and not writes and following and following[1:] == action[1:]
            )
            run = Run(kind, chunk, groups[index], reads, writes, following.kind if fuses else None)
            local = {CALLER, *partition.chunks_on(partition.stage_of(chunk))}
            yield from _receives(partition, run, local)
            yield run
            yield from _sends(partition, run, local)

    return Plan(schedule.name, partition, tuple(tuple(row(own)) for own in schedule.actions))


def plan_in_order(
    name: str, partition: Partition, actions: Sequence[Action], groups: Groups
) -> Plan:
    """The plan for actions that one process could run in this order."""
    stages = range(max(partition.chunk_stages) + 1)
    rows = (tuple(a for a in actions if partition.stage_of(a.piece) == stage) for stage in stages)
    return lower(
        Schedule(name, tuple(rows), partition.chunk_stages, len(groups)), partition, groups
    )


def plan_visits(partition: Partition, stage: int) -> dict[int, Visit]:
    """A stage's part in an inference call, by the chunk at which the call arrives."""
    visits = {}
    for owner, consecutive in itertools.groupby(range(partition.chunks), partition.stage_of):
        if owner != stage:
            continue
        chunks = list(consecutive)
        runs = [Run(Kind.FORWARD, c, (0,), *_edges(partition, Kind.FORWARD, c)) for c in chunks]
        receives = [recv for run in runs for recv in _receives(partition, run, set(chunks))]
        sends = [send for run in runs for send in _sends(partition, run, set(chunks))]
        # The call takes the nearest edges, so that it visits every chunk in order.
        entry = max(receives, key=lambda recv: (recv.edge.target == chunks[0], recv.edge.source))
        exit = min(sends, key=lambda send: (send.edge.target, -send.edge.source), default=None)
        visits[chunks[0]] = Visit(
            entry.edge,
            tuple(recv for recv in receives if recv is not entry),
            tuple(runs),
            tuple(send for send in sends if send is not exit),
            exit,
        )
    return visits


def _edges(
    partition: Partition, kind: Kind, chunk: int
) -> tuple[tuple[Edge, ...], tuple[Edge, ...]]:
    """The edges that a pass reads, and those that it writes."""
    ins, outs = partition.into(chunk), partition.out_of(chunk)
    if kind is Kind.FORWARD:
        return ins, outs
    if kind is Kind.WEIGHT_GRAD:
        return (), ()
    back = tuple(edge.reversed() for edge in ins if edge.source != CALLER)
    return tuple(edge.reversed() for edge in outs), back


def _receives(partition: Partition, run: Run, local: set[int]) -> list[Recv]:
    remote = (edge for edge in run.reads if edge.source not in local)
    return [Recv(edge, run.microbatches, partition.stage_of(edge.source)) for edge in remote]


def _sends(partition: Partition, run: Run, local: set[int]) -> list[Send]:
    remote = (edge for edge in run.writes if edge.target not in local)
    return [Send(edge, run.microbatches, partition.stage_of(edge.target)) for edge in remote]
