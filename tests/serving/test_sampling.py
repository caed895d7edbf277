import numpy as np
import pytest

from pipeactor.serving.engine.sampling import Sampler, Sampling, score

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32)
LOGITS = np.log(SHARES)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, SHARES),
        ({"temperature": 2}, SHARES**0.5),
        ({"top_p": 0.8}, SHARES * [0, 1, 0, 1, 1]),
        ({"temperature": 0.5, "top_p": 0.8}, SHARES**2 * [0, 1, 0, 1, 0]),
        ({"top_k": 3}, SHARES * [0, 1, 0, 1, 1]),
        ({"top_k": 3, "top_p": 0.8}, SHARES * [0, 1, 0, 1, 0]),  # of what top_k leaves
        ({"top_k": 99, "min_p": 0.2}, SHARES * [1, 1, 0, 1, 1]),
        ({"logit_bias": {1: -100, 2: np.log(4)}}, SHARES * [1, 0, 4, 1, 1]),
        *((each, np.eye(5)[1]) for each in [{"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}]),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, expected):
    sampler = Sampler(Sampling(**settings), [], 0, 0)
    found = np.bincount([sampler.draw(LOGITS) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(found, expected / expected.sum(), atol=0.025)
    assert not found[expected == 0].any()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.75}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),  # the prompt counts for this one only
    ],
)
def test_penalties(settings, expected):
    sampler = Sampler(Sampling(temperature=0, **settings), [0], 0, 0)
    assert [sampler.draw(np.array([4, 3, -1], "f4")) for _ in range(4)] == expected


def test_no_two_seeds_or_choices_share_a_sample():
    def sample(seed, index):
        sampler = Sampler(Sampling(), [], seed, index)
        return tuple(sampler.draw(LOGITS) for _ in range(40))

    pairs = [(seed, index) for seed in (0, 1, 2, -1, 2**32 + 1) for index in (0, 1)]
    assert len({sample(*pair) for pair in pairs * 2}) == len(pairs)


def test_scores_are_the_models_own_and_finite():
    token, logprob, top = score(np.append(LOGITS + 7, -np.inf), 5, 2)
    assert (token, logprob) == (5, -9999)
    assert list(top) == [1, 3] and list(top.values()) == pytest.approx(LOGITS[[1, 3]], abs=1e-5)
