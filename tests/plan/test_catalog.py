"""What every schedule must satisfy, and the checks of its arguments."""

import itertools
import random

import numpy as np
import pytest

from pipeactor.schedules import NAMES, Action, Kind, build, piece_stages, simulate

F, B, IN, W = Kind.FORWARD, Kind.BACKWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD


def play(schedule):
    """Run the stages as processes with mailboxes would, sharing no code with the validator."""
    last = len(schedule.piece_stages) - 1
    batch = list(range(schedule.microbatches))
    mail = {("activation", 0, index) for index in batch}
    log = {(work, piece): [] for work in (F, IN, W) for piece in range(last + 1)}
    todo = [list(reversed(row)) for row in schedule.actions]
    while any(todo):
        left = sum(map(len, todo))
        for stage, stack in enumerate(todo):
            while stack:
                kind, piece, index = stack[-1]
                needs = "activation" if kind is F else "intermediate" if kind is W else "gradient"
                if (needs, piece, index) not in mail:
                    break
                assert schedule.piece_stages[piece] == stage
                mail.remove((needs, piece, index))
                stack.pop()
                if kind is F and piece == last:
                    mail.add(("gradient", piece, index))
                elif kind is F:
                    mail.add(("activation", piece + 1, index))
                elif kind is not W and piece > 0:
                    mail.add(("gradient", piece - 1, index))
                if kind is IN:
                    mail.add(("intermediate", piece, index))
                for work in (IN, W) if kind is B else (kind,):
                    log[work, piece].append(index)
        assert sum(map(len, todo)) < left, "deadlock"
    assert not mail
    assert all(order == batch for order in log.values())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sample("1f1b", "interleaved", "dualpipe-v", "v-half")
def test_schedules_are_sound_up_to_16_stages_and_64_microbatches(name):
    rng = random.Random(name)
    sizes = [*itertools.product(range(1, 5), range(1, 10)), (16, 1), (16, 17), (16, 64), (1, 64)]
    sizes += [(rng.randint(1, 16), rng.randint(1, 64)) for _ in range(40)]
    for stages, microbatches in sizes:
        chunks = rng.randint(1, 4) if name == "interleaved" else None
        schedule = build(name, stages, microbatches, chunks)
        assert (schedule.stages, schedule.microbatches) == (stages, microbatches)
        assert schedule.piece_stages == piece_stages(name, stages, chunks)
        play(schedule)


@pytest.mark.parametrize(
    ("name", "chunks"),
    [("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("zb-h1", 1), ("zb-v", 2)],
)
def test_the_last_piece_runs_each_backward_right_after_its_forward(name, chunks):
    for stages, microbatches in itertools.product(range(1, 5), range(1, 14)):
        schedule = build(name, stages, microbatches, chunks)
        last = schedule.pieces - 1
        pairs = set(itertools.pairwise(schedule.actions[schedule.piece_stages[last]]))
        backward = IN if name.startswith("zb") else B
        for index in range(microbatches):
            assert (Action(F, last, index), Action(backward, last, index)) in pairs


@pytest.mark.parametrize("name", NAMES)
def test_which_schedules_split_the_backward_pass(name):
    kinds = {action.kind for row in build(name, 3, 5).actions for action in row}
    split = {"zb-h1": {F, IN, W}, "zb-v": {F, IN, W}, "dualpipe-v": {F, B, IN, W}}
    split["v-half"] = split["zb-h2"] = split["zb-v"]
    assert kinds == split.get(name, {F, B})


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_dualpipe_v_splits_no_more_passes_as_the_microbatches_grow(stages):
    for microbatches in (2 * stages, 31):
        rows = build("dualpipe-v", stages, microbatches).actions
        splits = [sum(action.kind is W for action in row) for row in rows]
        assert splits == [2 * stages - 1 - stage for stage in range(stages)]


@pytest.mark.parametrize("stages", [2, 3, 4, 8, 16])
def test_v_half_holds_half_of_what_1f1b_does_and_has_a_smaller_bubble(stages):
    half, usual = (simulate(build(name, stages, 3 * stages)) for name in ("v-half", "1f1b"))
    assert max(half.peak_activations) == stages // 2 + 1 and half.bubble < usual.bubble


@pytest.mark.parametrize("stages", [2, 3, 8])
def test_zb_h2_leaves_no_stage_idle_between_its_passes(stages):
    assert simulate(build("zb-h2", stages, 2 * stages)).bubble == 0


def test_placement():
    assert piece_stages("1f1b", 3) == (0, 1, 2)
    assert piece_stages("interleaved", 3) == (0, 1, 2, 0, 1, 2)
    assert piece_stages("interleaved", 2, 3) == (0, 1, 0, 1, 0, 1)
    assert piece_stages("zb-v", 3) == piece_stages("dualpipe-v", 3) == (0, 1, 2, 2, 1, 0)


def test_equal_arguments_give_the_same_object():
    assert build("zb-v", 2, 4) is build("zb-v", np.int64(2), 4, chunks=2)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (("1F1B", 2, 4), ValueError, "schedule must be one of 'gpipe', '1f1b'"),
        ((["gpipe"], 2, 4), TypeError, "schedule must be one of"),
        (("gpipe", 0, 4), ValueError, "stages must be at least 1"),
        (("gpipe", [1, 2], 4), TypeError, "stages must be an int"),
        (("gpipe", 2, 0), ValueError, "microbatches must be at least 1"),
        (("gpipe", 2, True), TypeError, "microbatches must be an int"),
        (("1f1b", 2, 4, 2), ValueError, "chunks must be 1 under schedule '1f1b'"),
        (("zb-v", 2, 4, 1), ValueError, "chunks must be 2 under schedule 'zb-v'"),
        (("dualpipe-v", 2, 4, 3), ValueError, "chunks must be 2 under schedule 'dualpipe-v'"),
        (("interleaved", 2, 4, 0), ValueError, "chunks must be at least 1"),
        (("interleaved", 2, 4, 2.0), TypeError, "chunks must be an int"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        build(*arguments)
