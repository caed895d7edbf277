import importlib

import numpy as np
import pytest

import pipeactor as pa


@pytest.fixture
def example(examples_folder):
    return importlib.import_module("image_encoder")


def encode(example, images):
    async def main(group):
        return await example.encode_batch(group, images if group.rank == 0 else None)

    return pa.spawn(main, pa.Topology(replicas=3), pa.InProcess())


@pytest.mark.parametrize("count", [2, 7])
async def test_encodings_come_back_in_the_original_order(example, count):
    images, weights = example.make_images(count), np.asarray(example.make_weights())
    expected = [
        np.mean(
            [
                np.tanh(image[top : top + 8, left : left + 8].ravel() @ weights)
                for top in range(0, image.shape[0], 8)
                for left in range(0, image.shape[1], 8)
            ],
            axis=0,
        )
        for image in images
    ]
    for encodings in await encode(example, images):
        np.testing.assert_allclose(encodings, expected, atol=1e-5)


async def test_a_bad_image_is_reported(example):
    with pytest.raises(pa.StageError, match="an image of 9x8"):
        await encode(example, [np.zeros((9, 8, 3))])
