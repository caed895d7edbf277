import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeactor.serving.engine import attention
from pipeactor.serving.engine.attention import Places


@pytest.mark.parametrize("page_size", [16, 48, 200])
@pytest.mark.parametrize("window", [None, 5, 140])
@pytest.mark.sample("None-16", "140-48")
def test_it_is_jaxs_attention_whatever_the_other_pages_hold(page_size, window):
    random, length = np.random.default_rng(0), 290
    q, (k, v) = (
        random.normal(size=(2, length, 4, 8)).astype("f4"),
        random.normal(size=(2, 2, length, 2, 8)).astype("f4"),
    )
    sizes = None if window is None else (window - 1, 0)
    expected = jax.nn.dot_product_attention(
        q, k, v, scale=1, is_causal=True, local_window_size=sizes
    )
    width = attention.table_width(length, page_size)
    tables = random.permutation(2 * width).reshape(2, width)
    cache = np.full((2 * width, *attention.page_type(k[0], page_size).shape), np.nan, "f4").view(
        "u4"
    )

    @jax.jit
    def run(cache, places, q, k, v):
        cache = attention.write(cache, places, k, v)
        return cache, attention.read(cache, places, q, jnp.float32, window)

    for text, end in enumerate([length - 1, 100]):
        positions = np.where(np.arange(length) < end, np.arange(length), -1)
        cache, found = run(cache, Places(positions, tables[text, None]), q[text], k[text], v[text])
        np.testing.assert_allclose(found[:end], expected[text, :end], atol=1e-5)
    rows = np.array([0, 1, 1, 0]), np.array([length - 1, 100, 101, -1])
    _, found = run(cache, Places(rows[1], tables[rows[0]]), q[rows], k[rows], v[rows])
    np.testing.assert_allclose(found[:3], expected[rows][:3], atol=1e-5)
