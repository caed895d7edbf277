import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor.compute import fingerprints

NORMAL = np.random.default_rng(0).standard_normal((3, 20_000))


def are_close(ours, theirs, platform="gpu"):
    return fingerprints.of(ours, platform).is_close_to(fingerprints.of(theirs, platform))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_last_bits_may_differ_but_not_the_draw_or_the_order(dtype, platform):
    values, eps = NORMAL[0].astype(dtype), float(jnp.finfo(dtype).eps)
    rounded = (NORMAL[0] * (1 + eps * np.sign(NORMAL[1]))).astype(dtype)
    assert not np.array_equal(values, rounded) and are_close([values], [rounded], platform)
    assert not are_close([values], [NORMAL[2].astype(dtype)], platform)
    assert not are_close([values], [values[::-1]], platform)


def test_a_small_leaf_is_not_hidden_by_a_large_one_and_integers_must_be_equal():
    assert not are_close([NORMAL, 1e-9 * NORMAL[0, :3]], [NORMAL, 1e-9 * NORMAL[1, :3]])
    assert not are_close([np.array([10**9])], [np.array([10**9 + 1])])
