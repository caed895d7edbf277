"""Images of different sizes: balanced, cut into patches, scattered, encoded and gathered.

python examples/image_encoder.py
"""

import asyncio

import jax
import jax.numpy as jnp
import numpy as np

import pipeactor as pa

PATCH, WIDTH = 8, 32


def make_images(count: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    sizes = random.integers(1, 9, (count, 2)) * PATCH
    return [random.random((height, width, 3), np.float32) for height, width in sizes]


def to_patches(image: np.ndarray) -> np.ndarray:
    height, width, channels = image.shape
    if height % PATCH or width % PATCH:
        raise ValueError(f"an image of {height}x{width} is not made of {PATCH}x{PATCH} patches")
    tiles = image.reshape(height // PATCH, PATCH, width // PATCH, PATCH, channels)
    return tiles.swapaxes(1, 2).reshape(-1, PATCH * PATCH * channels)


def make_weights() -> jax.Array:
    return jax.random.normal(jax.random.key(0), (PATCH * PATCH * 3, WIDTH)) / PATCH


def encode(weights: jax.Array, patches: np.ndarray, lengths: np.ndarray) -> jax.Array:
    """One vector for each image: the mean of its patches' embeddings."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    sums = jax.ops.segment_sum(jnp.tanh(patches @ weights), owners, len(lengths))
    return sums / lengths[:, None]


async def encode_batch(group: pa.Group, images: list[np.ndarray] | None) -> np.ndarray:
    """Rank 0 has the images. Every rank gets their encodings, in the original order."""
    pieces = None
    async with group.agree():  # a bad image raises on every rank, before any patch moves
        if images is not None:
            patches = [to_patches(image) for image in images]
            nothing = np.zeros((0, PATCH * PATCH * 3), np.float32)
            pieces = [
                {
                    "indices": np.array(share, int),
                    "lengths": np.array([len(patches[i]) for i in share], int),
                    "patches": np.concatenate([nothing, *(patches[i] for i in share)]),
                }
                for share in pa.balance([len(p) for p in patches], group.size)
            ]
    piece = await group.scatter(pieces)
    print(f"{len(piece['indices'])} images, {len(piece['patches'])} patches")
    encoded = encode(make_weights(), piece["patches"], piece["lengths"])
    indices, vectors = zip(*await group.all_gather((piece["indices"], encoded)), strict=True)
    return np.concatenate(vectors)[np.argsort(np.concatenate(indices))]


async def main(group: pa.Group) -> np.ndarray:
    return await encode_batch(group, make_images(12) if group.rank == 0 else None)


if __name__ == "__main__":
    encodings, *_ = asyncio.run(pa.spawn(main, pa.Topology(replicas=3)))
    print(f"encodings of shape {encodings.shape}")
