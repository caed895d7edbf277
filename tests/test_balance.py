import itertools
import random

import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor import balance


def totals(costs, lists):
    return [sum(costs[index] for index in indices) for indices in lists]


def test_every_item_is_placed_once_and_totals_differ_by_at_most_one_item():
    rng = random.Random(0)
    for _ in range(200):
        costs = [rng.randint(0, 40) ** 2 for _ in range(rng.randint(0, 50))]
        n = rng.randint(1, 9)
        lists = balance(costs, n)
        assert len(lists) == n
        assert sorted(itertools.chain(*lists)) == list(range(len(costs)))
        assert all(indices == sorted(indices) for indices in lists)
        assert np.ptp(totals(costs, lists)) <= max(costs, default=0)


def test_the_largest_total_is_within_a_third_of_the_best():
    rng = random.Random(1)
    for _ in range(60):
        n, costs = rng.randint(2, 3), rng.choices(range(1, 20), k=7)
        owners = np.array(list(itertools.product(range(n), repeat=len(costs))))
        best = np.max([(owners == owner) @ costs for owner in range(n)], axis=0).min()
        assert 3 * max(totals(costs, balance(costs, n))) <= 4 * best


def test_it_improves_on_placing_the_costliest_first():
    assert balance([3, 3, 2, 2, 2], 2) == [[2, 3, 4], [0, 1]]


@pytest.mark.parametrize("cost", [0, 0.1, 7])
def test_equal_items_are_dealt_in_turn(cost):
    assert balance([cost] * 5, 3) == [[0, 3], [1, 4], [2]]
    assert balance([cost], 3) == [[0], [], []]


@pytest.mark.parametrize("convert", [tuple, iter, jnp.array, lambda x: np.array(x, np.uint8)])
def test_any_sequence_of_numbers_gives_the_same_lists(convert):
    assert balance(convert([250, 200, 100, 150]), np.int64(2)) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("costs", "n", "error", "text"),
    [
        ([1], 0, ValueError, "n must be at least 1"),
        ([1], True, TypeError, "n must be an int"),
        ([1, float("inf")], 2, ValueError, r"costs\[1\] must be finite"),
        (["1"], 2, TypeError, r"costs\[0\] must be a number"),
        (np.ones((2, 2)), 2, TypeError, r"costs\[0\] must be a number"),
        ({0: 5}, 2, TypeError, "costs must be a sequence of numbers, not dict"),
        (5, 2, TypeError, "costs must be a sequence of numbers, not int"),
    ],
)
def test_bad_arguments_are_named(costs, n, error, text):
    with pytest.raises(error, match=text):
        balance(costs, n)
