"""The data that every contender computes on, in NumPy so that all get the same bits."""

from itertools import accumulate, pairwise

import numpy as np

from benchmarks.measure import Settings

STAGES = 2
IN_FLIGHT = 8
# Large enough that a wrongly scaled gradient shows in the second step's loss.
LEARNING_RATE = 0.05
ADAMW_LEARNING_RATE = 1e-5
TRANSFORMER_LEARNING_RATE = 1e-3
ENCODER_LEARNING_RATE = 1e-4
LLAMA_LEARNING_RATE = 1e-4
CLIP_NORM = 1.0
WEIGHT_DECAY = 0.1
NORM_EPSILON = 1e-5
HEADS = 4

_DOWN = [*range(STAGES)]
# The stage that holds each chunk of the model, under each schedule.
CHUNK_STAGES = {
    "gpipe": _DOWN,
    "1f1b": _DOWN,
    "zb-h1": _DOWN,
    "interleaved": _DOWN + _DOWN,
    "interleaved-zb": _DOWN + _DOWN,
    "zb-v": _DOWN + _DOWN[::-1],
}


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


def is_transformer(settings: Settings) -> bool:
    return hasattr(settings, "vocabulary")


def is_llama(settings: Settings) -> bool:
    return hasattr(settings, "kv_heads")


def embedding_weights(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The transformer's tied table of tokens, and its table of positions."""
    return (
        _noise((6,), (settings.vocabulary, settings.width), 0.02),
        _noise((7,), (settings.tokens, settings.width), 0.02),
    )


def norm_weights(width: int) -> tuple[np.ndarray, np.ndarray]:
    return np.ones(width, np.float32), np.zeros(width, np.float32)


def decoder_weights(index: int, width: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A block of the transformer: the weight and the bias of each of its parts."""
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {"norm1": norm_weights(width), "norm2": norm_weights(width)} | {
        name: (
            _noise((8, index, part), (rows * width, columns * width), 0.5 * (rows * width) ** -0.5),
            np.zeros(columns * width, np.float32),
        )
        for part, (name, (rows, columns)) in enumerate(shapes.items())
    }


def token_batch(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of one training step, and the token that follows each."""
    shape = (settings.microbatches * settings.rows, settings.tokens + 1)
    ids = np.random.default_rng(9).integers(settings.vocabulary, size=shape, dtype=np.int32)
    return ids[:, :-1].copy(), ids[:, 1:].copy()


def masked_batch(settings: Settings) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """`token_batch`, with a mask beside the targets that hides a tenth of them."""
    ids, targets = token_batch(settings)
    return ids, (targets, np.random.default_rng(10).random(ids.shape) < 0.9)


def chunk_blocks(settings: Settings) -> list[range]:
    """The blocks of each chunk, for the peers that are cut by hand."""
    chunks = len(CHUNK_STAGES[settings.schedule])
    # The transformer's head has the arithmetic of 2.5 blocks, and the loss besides. Whether four
    # chunks lie in a loop or in a V, the stage with the head gets 3 blocks and the other 5.
    shares = {2: [5, 3], 4: [3, 3, 2, 0]}[chunks] if is_transformer(settings) else [1] * chunks
    if is_llama(settings):  # its head has the arithmetic of 8 blocks
        shares = {2: [19, 11], 4: [10, 10, 9, 1]}[chunks]
    ends = [end * settings.blocks // sum(shares) for end in accumulate(shares, initial=0)]
    return [range(*pair) for pair in pairwise(ends)]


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
