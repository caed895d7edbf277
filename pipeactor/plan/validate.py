"""The proof that a schedule is complete, ordered and free of deadlock."""

from collections import defaultdict, deque

from pipeactor.plan.dependencies import run_order
from pipeactor.plan.schedules.actions import Action, Kind, Schedule

# A whole backward pass does the work of both halves.
_WORK = {
    Kind.FORWARD: (Kind.FORWARD,),
    Kind.BACKWARD: (Kind.INPUT_GRAD, Kind.WEIGHT_GRAD),
    Kind.INPUT_GRAD: (Kind.INPUT_GRAD,),
    Kind.WEIGHT_GRAD: (Kind.WEIGHT_GRAD,),
}


def validate(schedule: Schedule) -> None:
    """Raise `ValueError`, naming the action at fault, unless the schedule is sound.

    In a sound schedule each piece's own stage computes its forwards, its input gradients and its
    weight gradients exactly once per microbatch, each in microbatch order, and every stage ends.
    Batch statistics and bit-reproducible gradient sums rely on that order.
    """
    fault = _find_fault(schedule)
    if fault is not None:
        raise ValueError(f"schedule {schedule.name!r} is invalid: {fault}")
    deque(run_order(schedule), maxlen=0)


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
