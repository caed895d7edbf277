import pytest

from pipeactor.schedules import Action, Kind, Schedule, simulate, validate

KINDS = dict(zip("FBIW", Kind, strict=True))


def parse(*rows, piece_stages=(0, 1), microbatches=2):
    """An action is a letter, a piece and a microbatch."""
    actions = tuple(
        tuple(Action(KINDS[word[0]], int(word[1]), int(word[2])) for word in row.split())
        for row in rows
    )
    return Schedule("test", actions, piece_stages, microbatches)


@pytest.mark.parametrize(
    ("first_stage", "text"),
    [
        ("F00 F01 B00", "input gradient of microbatch 1 on piece 0 is missing"),
        ("F00 F01 I00 W00 I01", "weight gradient of microbatch 1 on piece 0 is missing"),
        ("F00 B00 B01", "forward of microbatch 1 on piece 0 is missing"),
        ("F00 F00 F01 B00 B01", "forward of microbatch 0 on piece 0 is computed twice"),
        ("F00 F01 B00 W00 B01", "weight gradient of microbatch 0 on piece 0 is computed twice"),
        ("F01 F00 B00 B01", "runs before the forward of microbatch 0"),
        ("F00 F01 B01 B00", "runs before the input gradient of microbatch 0"),
        ("F00 F01 I00 I01 W01 W00", "runs before the weight gradient of microbatch 0"),
        ("F00 F01 I00 B01 W00", "runs before the weight gradient of microbatch 0"),
        ("F00 F01 F02 B00 B01", "microbatch 2 on piece 0 is out of range"),
        ("F00 F01 F20 B00 B01", "piece 2 is out of range"),
        ("F00 F10 F01 B00 B01", "stage 0 runs the forward .* piece 1, but does not hold"),
        ("F00 F01 W00 I00 I01 W01", "deadlocks: stage 0 waits for the input gradient"),
        ("B00 F00 F01 B01", "deadlocks: stage 0 waits for the backward .* stage 1 waits"),
    ],
)
def test_faults_are_named(first_stage, text):
    with pytest.raises(ValueError, match=text):
        validate(parse(first_stage, "F10 B10 F11 B11"))


@pytest.mark.parametrize("check", [validate, simulate])
def test_orders_that_are_sound_alone_can_deadlock_together(check):
    with pytest.raises(ValueError, match="stage 1 waits for the forward of microbatch 1"):
        check(parse("F00 B00 F01 B01", "F10 F11 B10 B11"))


def test_whole_and_split_backward_passes_can_be_mixed():
    schedule = parse("F00 F01 B00 I01 W01", "F10 I10 W10 F11 B11")
    validate(schedule)
    assert simulate(schedule).makespan == 9


def test_an_empty_schedule_is_invalid():
    with pytest.raises(ValueError, match="at least one piece and one microbatch"):
        validate(parse("", "", microbatches=0))
