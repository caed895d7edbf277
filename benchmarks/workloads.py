"""The data that every contender computes on, in NumPy so that all get the same bits."""

import numpy as np

from benchmarks.measure import Settings

STAGES = 2
IN_FLIGHT = 8
# Large enough that a wrongly scaled gradient shows in the second step's loss.
LEARNING_RATE = 0.05
ADAMW_LEARNING_RATE = 1e-5


def _noise(seed: tuple[int, ...], shape: tuple[int, ...], deviation: float) -> np.ndarray:
    values = np.random.default_rng(seed).random(shape, dtype=np.float32)
    values -= 0.5
    values *= deviation * 12**0.5
    return values


def block_weights(index: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """W1 and W2 of the residual block `x + tanh(x @ W1) @ W2`."""
    return (
        _noise((0, index), (width, 4 * width), width**-0.5),
        _noise((1, index), (4 * width, width), 0.5 * (4 * width) ** -0.5),
    )


def batch(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and targets of one training step."""
    shape = (settings.microbatches * settings.rows, settings.width)
    return _noise((2,), shape, 1.0), _noise((3,), shape, 1.0)


def request(settings: Settings) -> np.ndarray:
    """The input of one inference call."""
    return _noise((4,), (settings.rows, settings.width), 1.0)


def payload(size: int) -> np.ndarray:
    """`size` bytes of float32."""
    return _noise((5,), (size // 4,), 1.0)


def fingerprint(result: np.ndarray) -> list[float]:
    """A few numbers that differ if two results do."""
    return [float(result.size), float(result.flat[-1]), float(np.square(result).mean(dtype=float))]


def size_label(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:g} {name}"
    return f"{size} bytes"
