"""The order of one stage's actions under each schedule.

Each function takes (stage, stages, microbatches, chunks).
"""

from collections import defaultdict
from itertools import count, pairwise

from pipeactor.plan.schedules.actions import Action, Kind


def gpipe(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """All forwards, then all backwards."""
    kinds = (Kind.FORWARD, Kind.BACKWARD)
    return [Action(kind, stage, index) for kind in kinds for index in range(microbatches)]


def one_forward_one_backward(
    stage: int, stages: int, microbatches: int, chunks: int
) -> list[Action]:
    """Run ahead by one forward for each later stage, then alternate."""
    passes = gpipe(stage, stages, microbatches, chunks)
    leads = [stages - 1 - stage] * microbatches
    return _alternate(passes[:microbatches], passes[microbatches:], leads)


def interleaved(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """1F1B over several chunks: a round of microbatches passes one chunk, then the next."""
    if chunks == 1:
        return one_forward_one_backward(stage, stages, microbatches, chunks)
    own = range(stage, stages * chunks, stages)
    forwards: list[Action] = []
    backwards: list[Action] = []
    leads: list[int] = []
    for members in _rounds(microbatches, stages):
        forwards += [Action(Kind.FORWARD, p, index) for p in own for index in members]
        backwards += [Action(Kind.BACKWARD, p, index) for p in own[::-1] for index in members]
        lead = (chunks - 1) * len(members) + 2 * (stages - 1 - stage)
        leads += [lead] * (chunks * len(members))
    return _alternate(forwards, backwards, leads)


def zero_bubble_h1(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """1F1B, where stage s keeps s weight gradients back to fill its wait at the end."""
    return _zero_bubble(stage, stages, microbatches, 1)


def zero_bubble_h2(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """`zero_bubble_h1`, running twice as far ahead, which fills the wait at the start too."""
    return _zero_bubble(stage, stages, microbatches, 2)


def _zero_bubble(stage: int, stages: int, microbatches: int, depth: int) -> list[Action]:
    passes, actions, lag = gpipe(stage, stages, microbatches, 1), [], depth * stage
    leads = [depth * (stages - 1 - stage)] * microbatches
    for action in _alternate(passes[:microbatches], passes[microbatches:], leads):
        if action.kind is Kind.FORWARD:
            actions.append(action)
            continue
        actions.append(action._replace(kind=Kind.INPUT_GRAD))
        if action.microbatch >= lag:
            actions.append(Action(Kind.WEIGHT_GRAD, stage, action.microbatch - lag))
    kept_back = range(max(microbatches - lag, 0), microbatches)
    return actions + [Action(Kind.WEIGHT_GRAD, stage, index) for index in kept_back]


def zero_bubble_v(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """The model runs down the stages and back up, so the first stage also has the loss."""
    down, up = stage, 2 * stages - 1 - stage
    forward_down, input_down, weight_down = _split_passes(down)
    forward_up, input_up, weight_up = _split_passes(up)
    whole_up = [forward_up, input_up, weight_up]
    remaining = stages - stage

    padded = max(microbatches, 2 * stages - 1)  # the least that the pattern needs
    pattern = [forward_down] * (2 * remaining - 1)
    pattern += [forward_up, forward_down] * stage
    pattern += whole_up * remaining
    pattern += [forward_down, input_down, weight_down, *whole_up] * (
        padded - 2 * stages + stage + 1
    )
    pattern += [input_down, weight_down, *whole_up] * (remaining - 1)
    pattern += [input_down, input_up] * stage
    pattern += [input_down, weight_down] * remaining
    pattern += [weight_up] * stage + [weight_down] * stage
    return _numbered(pattern, microbatches)


def dualpipe_v(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """The V of `zero_bubble_v`, with whole backward passes but for the first and last few."""
    down, up = stage, 2 * stages - 1 - stage
    forward_down, input_down, _ = _split_passes(down)
    forward_up, input_up, weight_up = _split_passes(up)
    backward_down, backward_up = (Kind.BACKWARD, down), (Kind.BACKWARD, up)
    later = stages - 1 - stage

    padded = max(microbatches, 2 * stages)  # the least that the pattern needs
    pattern = [forward_down] * (2 * later)
    pattern += [forward_down, forward_up] * (stage + 1)
    pattern += [input_up, weight_up, forward_up] * later
    pattern += [forward_down, backward_up, forward_up, backward_down] * (
        padded - 2 * stages + stage + 1
    )
    pattern += [backward_up, forward_up, backward_down] * later

    # Of the backward passes that are left for both chunks, the second half keeps its weight
    # gradients back. They then fill the waits for the first chunk's last gradients.
    both = [up, down] * (stage + 1)
    whole, split = both[: stage + 1], both[stage + 1 :]
    pattern += [(Kind.BACKWARD, chunk) for chunk in whole]
    pattern += [(Kind.INPUT_GRAD, chunk) for chunk in split]
    kept_back = [(Kind.WEIGHT_GRAD, chunk) for chunk in split + [down] * later]
    for weight in kept_back[:later]:
        pattern += [weight, input_down]
    return _numbered(pattern + kept_back[later:], microbatches)


def v_half(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    """The V of `zero_bubble_v`, which each microbatch passes so soon that half as many are held.

    A stage has six passes for a microbatch, and repeats the same six slots of time for the next.
    """
    down, up = stage, 2 * stages - 1 - stage
    forward_down, forward_up, input_up, input_down = taken = _v_half_slots(stage, stages)
    slots = {(Kind.FORWARD, down): forward_down, (Kind.FORWARD, up): forward_up}
    for chunk, slot in ((up, input_up), (down, input_down)):
        free = next(s for s in count(slot) if all((s - other) % 6 for other in taken))
        slots |= {(Kind.INPUT_GRAD, chunk): slot, (Kind.WEIGHT_GRAD, chunk): free}
        taken = (*taken, free)
    timed = {
        slot + 6 * index: Action(kind, chunk, index)
        for (kind, chunk), slot in slots.items()
        for index in range(microbatches)
    }
    return [timed[slot] for slot in sorted(timed)]


def _v_half_slots(stage: int, stages: int) -> tuple[int, ...]:
    """When the first microbatch's two forward passes and its two input gradients run on a stage.

    A hop down the stages takes two slots, and a hop up one. It waits at its three turns, so that
    the repeats miss each other.
    """
    turn = 3 * (stages - 1) + 1
    back = turn + (1 if stages % 2 else 4)
    return 2 * stage, turn - stage, back + 2 * stage, back + turn + 1 - stage


def _numbered(pattern: list[tuple[Kind, int]], microbatches: int) -> list[Action]:
    """Give each pass the next microbatch, and drop the passes beyond the last one.

    That cannot cause a deadlock, because no action waits for another microbatch.
    """
    indices: defaultdict[tuple[Kind, int], count[int]] = defaultdict(count)
    actions = []
    for kind, chunk in pattern:
        halves = (Kind.INPUT_GRAD, Kind.WEIGHT_GRAD) if kind is Kind.BACKWARD else (kind,)
        actions.append(Action(kind, chunk, max(next(indices[half, chunk]) for half in halves)))
    return [action for action in actions if action.microbatch < microbatches]


def _split_passes(chunk: int) -> list[tuple[Kind, int]]:
    return [(kind, chunk) for kind in (Kind.FORWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD)]


def _rounds(microbatches: int, stages: int) -> list[range]:
    """Cut the microbatches into rounds that never shrink.

    A round of fewer than `stages` would leave stages idle, so a remainder joins the last rounds.
    """
    rounds = max(microbatches // stages, 1)
    size, larger = divmod(microbatches, rounds)
    starts = [index * size + max(index - (rounds - larger), 0) for index in range(rounds + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


def _alternate(forwards: list[Action], backwards: list[Action], leads: list[int]) -> list[Action]:
    """Merge the two lists so that backward i follows forward i + leads[i]."""
    actions = []
    taken = 0
    for index, (backward, lead) in enumerate(zip(backwards, leads, strict=True)):
        due = index + lead + 1
        actions += [*forwards[taken:due], backward]
        taken = due
    return actions
