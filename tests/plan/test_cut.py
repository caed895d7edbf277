import itertools
import random

import numpy as np
import pytest

from pipeactor.plan.cut import best_cut, even_cut


def cheapest_cut(costs, pieces):
    sums = np.cumsum([0.0, *costs])
    return np.diff(best_cut([sums - sums[:, None]] * pieces, np.zeros(len(sums)))).tolist()


def totals(costs, counts):
    bounds = [0, *itertools.accumulate(counts)]
    return [sum(costs[start:stop]) for start, stop in itertools.pairwise(bounds)]


def all_cuts(layers, pieces):
    for inner in itertools.combinations(range(1, layers), pieces - 1):
        yield [stop - start for start, stop in itertools.pairwise([0, *inner, layers])]


def brute_force(costs, pieces):
    def badness(counts):
        sums = totals(costs, counts)
        longest_first = [-count for count in counts]
        return max(sums), sum(s * s for s in sums), sum(c * c for c in counts), longest_first

    return min(all_cuts(len(costs), pieces), key=badness)


def test_even_cut():
    assert even_cut(8, 3) == [3, 3, 2]
    assert even_cut(3, 3) == [1, 1, 1]
    assert even_cut(5, 1) == [5]


@pytest.mark.parametrize("choices", [[0, 0, 1], [1, 1, 1, 10], range(6)])
def test_cheapest_cut_equals_brute_force(choices):
    rng = random.Random(0)
    for _ in range(150):
        costs = rng.choices(choices, k=rng.randint(1, 10))
        pieces = rng.randint(1, len(costs))
        assert cheapest_cut(costs, pieces) == brute_force(costs, pieces), (costs, pieces)


@pytest.mark.parametrize("cost", [0, 0.1, 1e-300, 1e20])
def test_equal_layers_are_cut_evenly(cost):
    for layers in (7, 12, 29):
        for pieces in range(1, layers + 1):
            assert cheapest_cut([cost] * layers, pieces) == even_cut(layers, pieces)


def test_each_chunk_has_costs_of_its_own_and_a_cheap_place_is_worth_a_little():
    sums = np.arange(101.0)
    costs, price = sums - sums[:, None], np.ones(101)
    assert best_cut([costs, 3 * costs], price)[1] in (75, 76)
    price[[51, 60]] = 0.5, 0
    assert best_cut([costs] * 2, price) == [0, 51, 100]


@pytest.mark.parametrize(
    ("cut", "arguments", "error", "text"),
    [
        (even_cut, (2, 3), ValueError, r"cannot cut 2 layer\(s\) into 3"),
        (even_cut, (2, 0), ValueError, "pieces must be at least 1"),
        (even_cut, (2.0, 1), TypeError, "layers must be an int"),
    ],
)
def test_bad_arguments_are_named(cut, arguments, error, text):
    with pytest.raises(error, match=text):
        cut(*arguments)
