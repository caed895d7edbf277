"""A text as rows of tokens: Grain batches for training, and one batch that is held out."""

import unicodedata
from pathlib import Path
from typing import Any

import grain
import numpy as np

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT_ROWS = 32
FEWEST_TOKENS = 20
PADDING = -1


def read_text(path: Path | None) -> str:
    """A UTF-8 file. Raises ValueError if it is unusable.

    The default is the part of Python's documentation that `help()` shows, which comes with Python.
    It is by the Python Software Foundation and its contributors, under the PSF License.
    """
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes, as UTF-16 and binary files do; save it as UTF-8")
    return unicodedata.normalize("NFC", text)  # an accent may have been saved apart from its letter


def tidied(text: str) -> str:
    """The text without what editors change unseen: no-break spaces, and blanks at the ends."""
    lines = text.replace("\N{NO-BREAK SPACE}", " ").rstrip().split("\n")
    return "".join(f"{line.rstrip()}\n" for line in lines) if text.strip() else ""


def split_rows(tokens: list[int], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `length + 1` tokens: some to train on, and the last ones to evaluate on."""
    count = (len(tokens) - 1) // length
    if count < 2:
        raise ValueError(
            f"the text has {len(tokens)} tokens, but rows of {length} need at least "
            f"{2 * length + 1}; give a longer text or a smaller --length"
        )
    rows = np.lib.stride_tricks.sliding_window_view(np.array(tokens, np.int32), length + 1)[
        ::length
    ]
    held_out = int(np.clip(count * HELD_OUT_SHARE, 1, MOST_HELD_OUT_ROWS))
    return rows[:-held_out], rows[-held_out:]


def inputs_and_targets(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows[:, :-1], rows[:, 1:]


def loader(rows: np.ndarray, batch_size: int, seed: int) -> Any:
    """Endless batches, shuffled anew in each epoch. `get_state()` gives its position."""
    endless = grain.MapDataset.source(rows).shuffle(seed).repeat()
    in_this_thread = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(endless.to_iter_dataset(in_this_thread).batch(batch_size).map(inputs_and_targets))


def masked_batches(tokens: np.ndarray, length: int, batch_size: int, seed: int) -> tuple[Any, Any]:
    """Endless batches by their number, and a batch of the text's end, which they leave out.

    No token is dropped: the last row of each part is padded, and the targets come with a mask.
    """
    if len(tokens) < FEWEST_TOKENS:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs at least {FEWEST_TOKENS}")
    end = len(tokens) - min(int(len(tokens) * HELD_OUT_SHARE), batch_size * length)
    endless = grain.MapDataset.source(padded_rows(tokens[:end], length)).shuffle(seed).repeat()
    return endless.batch(batch_size).map(masked), masked(padded_rows(tokens[end - 1 :], length))


def padded_rows(tokens: np.ndarray, length: int) -> np.ndarray:
    """Rows of `length + 1` tokens, each of which begins with the last of the row before it."""
    padded = np.pad(tokens, (0, (1 - len(tokens)) % length), constant_values=PADDING)
    return np.lib.stride_tricks.sliding_window_view(padded, length + 1)[::length]


def masked(rows: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    inputs, targets = inputs_and_targets(np.maximum(rows, 0))
    return inputs, {"tokens": targets, "mask": rows[:, 1:] != PADDING}
