import pytest

from pipeactor.schedules import NAMES, Costs, Kind, build, simulate


@pytest.mark.parametrize("p", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("multiple", [2, 3, 5])
def test_equal_costs_give_the_published_bubbles(p, multiple):
    f = b = w = 12
    published = {
        ("gpipe", 1): (p - 1) * (f + b + w),
        ("1f1b", 1): (p - 1) * (f + b + w),
        **{("interleaved", v): (p - 1) * (f + b + w) / v for v in (1, 2, 3, 4)},
        ("zb-h1", 1): (p - 1) * (f + b - w),
        ("zb-v", 2): 0,
        ("dualpipe-v", 2): (p - 1) * w / 2,
    }
    for (name, chunks), bubble in published.items():
        result = simulate(build(name, p, multiple * p, chunks), Costs(f, b, w))
        assert result.bubble == bubble, (name, chunks)


def test_unequal_costs_follow_the_same_formulas():
    costs = Costs(forward=6, input_grad=8, weight_grad=4)
    bubbles = [simulate(build(name, 4, 12), costs).bubble for name in NAMES[:4]]
    assert bubbles == [3 * 18, 3 * 18, 3 * 18 / 2, 3 * (6 + 8 - 4)]


@pytest.mark.parametrize("microbatches", range(4, 14))
def test_a_remainder_does_not_widen_the_bubble_of_two_interleaved_chunks(microbatches):
    assert simulate(build("interleaved", 4, microbatches)).bubble == 3 * 3 / 2


@pytest.mark.parametrize("microbatches", [8, 80])
def test_peak_activations(microbatches):
    peaks = {name: simulate(build(name, 4, microbatches)).peak_activations for name in NAMES}
    assert peaks == {
        "gpipe": (microbatches,) * 4,
        "1f1b": (4, 3, 2, 1),
        "interleaved": (5.5, 4.5, 3.5, 2.5),
        "zb-h1": (4, 4, 4, 4),
        "zb-h2": (7, 7, 7, 7),
        "zb-v": (4, 4, 4, 4),
        "dualpipe-v": (4.5, 4.5, 4.5, 4.5),
        "v-half": (3, 3, 3, 3),
    }


def test_spans_with_costs_by_piece_and_a_transfer_delay():
    costs = {
        (Kind.FORWARD, 0): 1,
        (Kind.FORWARD, 1): 2,
        (Kind.BACKWARD, 0): 3,
        (Kind.INPUT_GRAD, 1): 1,
        (Kind.WEIGHT_GRAD, 1): 3,
    }
    schedule = build("1f1b", 2, 2)
    result = simulate(schedule, costs, transfer=0.5)
    assert [[(span.start, span.end) for span in row] for row in result.spans] == [
        [(0, 1), (1, 2), (8, 11), (14, 17)],
        [(1.5, 3.5), (3.5, 7.5), (7.5, 9.5), (9.5, 13.5)],
    ]
    assert tuple(tuple(span.action for span in row) for row in result.spans) == schedule.actions
    assert (result.makespan, result.bubble) == (17, 9)
    assert result.idle_fraction == pytest.approx(1 - 20 / 34)


def test_pieces_on_one_stage_need_no_transfer():
    assert simulate(build("zb-v", 1, 2), transfer=100).makespan == 6


def test_absent_costs_are_zero():
    result = simulate(build("zb-h1", 2, 4), {})
    assert (result.makespan, result.bubble, result.idle_fraction) == (0, 0, 0)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"costs": Costs(forward=-1)}, ValueError, "costs.forward must be finite"),
        ({"costs": {(Kind.FORWARD, 0): float("nan")}}, ValueError, "must be finite"),
        ({"costs": {(Kind.FORWARD, 2): 1}}, ValueError, "costs has the key"),
        ({"costs": {("forward", 0): 1}}, ValueError, "costs has the key"),
        ({"costs": [1, 1, 1]}, TypeError, "costs must be a Costs or a mapping"),
        ({"transfer": "1"}, TypeError, "transfer must be a number"),
    ],
)
def test_bad_costs_are_named(options, error, text):
    with pytest.raises(error, match=text):
        simulate(build("gpipe", 2, 2), **options)
