"""What each action waits for. Sends never block, so an action waits only for its input."""

from collections import deque
from collections.abc import Iterator

from pipeactor.plan.schedules.actions import Action, Kind, Schedule


def run_order(schedule: Schedule) -> Iterator[tuple[int, Action, Action | None]]:
    """Yield (stage, action, source), each action after its source and its stage's earlier ones.

    The source is the action that makes the input, or None if the caller gives it. Raises
    `ValueError` at a deadlock.
    """
    whole = {action for row in schedule.actions for action in row if action.kind is Kind.BACKWARD}
    queues = [deque(row) for row in schedule.actions]
    done: set[Action] = set()
    waiting: dict[Action, list[int]] = {}
    runnable = list(range(schedule.stages))
    while runnable:
        stage = runnable.pop()
        queue = queues[stage]
        while queue:
            source = _source(queue[0], schedule.pieces, whole)
            if source is not None and source not in done:
                waiting.setdefault(source, []).append(stage)
                break
            action = queue.popleft()
            done.add(action)
            runnable += waiting.pop(action, ())
            yield stage, action, source
    if waiting:
        stuck = sorted((stage, str(source)) for source in waiting for stage in waiting[source])
        waits = "; ".join(f"stage {stage} waits for the {source}" for stage, source in stuck)
        raise ValueError(f"schedule {schedule.name!r} deadlocks: {waits}")


def _source(action: Action, pieces: int, whole: set[Action]) -> Action | None:
    kind, piece, microbatch = action
    if kind is Kind.FORWARD:
        return Action(kind, piece - 1, microbatch) if piece else None
    if kind is Kind.WEIGHT_GRAD:
        return Action(Kind.INPUT_GRAD, piece, microbatch)
    if piece == pieces - 1:
        return Action(Kind.FORWARD, piece, microbatch)
    # The piece's own forward is implied: this gradient descends from it.
    backward = Action(Kind.BACKWARD, piece + 1, microbatch)
    return backward if backward in whole else Action(Kind.INPUT_GRAD, piece + 1, microbatch)
