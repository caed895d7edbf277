"""Checks that a schedule is complete and ordered, and that a plan cannot deadlock."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator

from pipeactor.core.topology import CALLER
from pipeactor.plan.instructions import Instruction, Plan, Recv, Run, Send
from pipeactor.plan.lower import lower
from pipeactor.plan.schedules.actions import Action, Kind, Schedule

# A whole backward pass does the work of both halves.
_WORK = {
    Kind.FORWARD: (Kind.FORWARD,),
    Kind.BACKWARD: (Kind.INPUT_GRAD, Kind.WEIGHT_GRAD),
    Kind.INPUT_GRAD: (Kind.INPUT_GRAD,),
    Kind.WEIGHT_GRAD: (Kind.WEIGHT_GRAD,),
}
_FOLLOWS = {
    Kind.BACKWARD: Kind.FORWARD,
    Kind.INPUT_GRAD: Kind.FORWARD,
    Kind.WEIGHT_GRAD: Kind.INPUT_GRAD,
}


def validate(schedule: Schedule) -> None:
    """Raise `ValueError`, naming the action at fault, unless the schedule is sound.

    In a sound schedule each chunk's own stage computes its forwards, its input gradients and its
    weight gradients exactly once per microbatch, each in microbatch order, and every stage ends.
    Batch statistics and bit-reproducible gradient sums rely on that order.
    """
    fault = _find_fault(schedule)
    if fault is not None:
        raise ValueError(f"schedule {schedule.name!r} is invalid: {fault}")
    validate_plan(lower(schedule))


def validate_plan(plan: Plan) -> None:
    """Raise `ValueError` unless every message is sent and received once, and every stage ends."""
    placed = [(stage, each) for stage, row in enumerate(plan.instructions) for each in row]
    sent = Counter(_message(stage, each) for stage, each in placed if type(each) is Send)
    received = Counter(_message(stage, each) for stage, each in placed if type(each) is Recv)
    for stage, each in placed:
        if type(each) is not Run and {sent[key := _message(stage, each)], received[key]} != {1}:
            raise ValueError(
                f"plan {plan.name!r} is invalid: on stage {stage}, {each} is unmatched"
            )
    deque(run_order(plan), maxlen=0)


def run_order(plan: Plan) -> Iterator[tuple[int, Instruction]]:
    """Yield each (stage, instruction) after all that it needs. A deadlock is a `ValueError`."""
    queues = [deque(row) for row in plan.instructions]
    there: set[Hashable] = set()
    waiting: dict[Hashable, list[int]] = {}
    runnable = list(range(len(queues)))
    while runnable:
        queue = queues[stage := runnable.pop()]
        while queue:
            needs, gives = _needs_and_gives(stage, queue[0])
            if missing := [need for need in needs if need not in there]:
                waiting.setdefault(missing[0], []).append(stage)
                break
            there.update(gives)
            runnable += [other for given in gives for other in waiting.pop(given, ())]
            yield stage, queue.popleft()
    if waiting:
        stuck = sorted((stage, _origin(plan, need)) for need in waiting for stage in waiting[need])
        waits = "; ".join(f"stage {stage} waits for {what}" for stage, what in stuck)
        raise ValueError(f"schedule {plan.name!r} deadlocks: {waits}")


def _message(stage: int, each: Instruction) -> Hashable:
    assert not isinstance(each, Run)
    route = (stage, each.peer) if type(each) is Send else (each.peer, stage)
    return each.edge, each.microbatches[0], route, each.microbatches


def _needs_and_gives(stage: int, each: Instruction) -> tuple[list[Hashable], list[Hashable]]:
    """Passes are named by their `Action`; trees and messages begin with edge and microbatch."""
    if not isinstance(each, Run):
        trees: list[Hashable] = [(each.edge, index, stage) for index in each.microbatches]
        message = [_message(stage, each)]
        return (trees, message) if type(each) is Send else (message, trees)
    needs: list[Hashable] = []
    gives: list[Hashable] = []
    for index in each.microbatches:
        needs += [(edge, index, stage) for edge in each.reads if edge.source != CALLER]
        needs += [Action(_FOLLOWS[each.kind], each.chunk, index)] if each.kind in _FOLLOWS else []
        gives += [(edge, index, stage) for edge in each.writes]
        gives.append(Action(each.kind, each.chunk, index))
    return needs, gives


def _origin(plan: Plan, need: Hashable) -> str:
    """The pass that would make it."""
    if isinstance(need, Action):
        return f"the {need}"
    assert isinstance(need, tuple)
    edge, index = need[:2]
    runs = (each for row in plan.instructions for each in row if type(each) is Run)
    for run in runs:
        if edge in run.writes and index in run.microbatches:
            return f"the {Action(run.kind, run.chunk, index)}"
    return f"microbatch {index} from chunk {edge.source}, which no pass makes"


def _find_fault(schedule: Schedule) -> str | None:
    due: defaultdict[tuple[Kind, int], int] = defaultdict(int)
    pieces, microbatches = range(schedule.pieces), range(schedule.microbatches)
    if not pieces or not microbatches:
        return "it needs at least one piece and one microbatch"
    for stage, row in enumerate(schedule.actions):
        for action in row:
            kind, piece, microbatch = action
            if piece not in pieces or microbatch not in microbatches:
                return f"the {action} is out of range"
            if schedule.piece_stages[piece] != stage:
                return f"stage {stage} runs the {action}, but does not hold that piece"
            for work in _WORK[kind]:
                expected = due[work, piece]
                if microbatch < expected:
                    return f"the {Action(work, piece, microbatch)} is computed twice"
                if microbatch > expected:
                    return f"the {action} runs before the {work.value} of microbatch {expected}"
                due[work, piece] = expected + 1
    for piece in pieces:
        for work in (Kind.FORWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD):
            if due[work, piece] < schedule.microbatches:
                return f"the {Action(work, piece, due[work, piece])} is missing"
    return None
