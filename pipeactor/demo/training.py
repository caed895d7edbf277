"""The demo's training loop, and text sampled through the same trainer."""

import asyncio
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tqdm import tqdm

from pipeactor.trainer import Trainer

CONTEXT = 32
ROWS = 48
SAMPLE_BYTES = 240
TEMPERATURE = 0.5


def batch_for(text: bytes, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Random windows of the text. They depend on the step alone, so a resumed run sees the same."""
    starts = np.random.default_rng(step).integers(len(text) - CONTEXT, size=(ROWS, 1))
    windows = np.frombuffer(text, np.uint8)[starts + np.arange(CONTEXT + 1)].astype(np.int32)
    return windows[:, :-1], windows[:, 1:]


async def train(trainer: Trainer, text: bytes, steps: int, stop_signals: list[int]) -> None:
    """Train until `steps` are done in all, or `stop_signals` is no longer empty."""
    losses: list[float] = []
    compiled_at, rate = 0.0, ""
    # A log file gets a line now and then, not ten a second.
    interval = 0.1 if sys.stderr.isatty() else 5.0
    with tqdm(total=steps, initial=trainer.step_count, unit="step", mininterval=interval) as bar:
        for step in range(trainer.step_count, steps):
            if stop_signals:
                break
            losses.append(float((await trainer.step(*batch_for(text, step))).loss))
            if len(losses) == 1:
                compiled_at = time.perf_counter()
            else:
                tokens = (len(losses) - 1) * ROWS * CONTEXT
                rate = f", {tokens / (time.perf_counter() - compiled_at):,.0f} tokens/s"
            bar.set_postfix_str(f"loss {losses[-1]:.3f}{rate}", refresh=False)
            bar.update()
    if losses:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}{rate}.")


async def sample(trainer: Trainer, text: bytes) -> str:
    """Continue the text's opening, one byte at a time. The window's fixed size compiles once."""
    rng = np.random.default_rng(0)
    written = list(text[:CONTEXT])
    for _ in range(SAMPLE_BYTES):
        logits = (await trainer(np.array([written[-CONTEXT:]], np.int32)))[0, -1]
        written.append(int(np.argmax(logits / TEMPERATURE + rng.gumbel(size=logits.shape))))
    # A young model writes any byte, and control characters would garble the terminal.
    decoded = bytes(written).decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in decoded)


@contextmanager
def deferred_stop_signals() -> Iterator[list[int]]:
    """Note the first Ctrl-C or SIGTERM in the list instead of stopping. A second acts as usual."""
    loop = asyncio.get_running_loop()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    received: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)

    def note(number: int) -> None:
        received.append(number)
        restore()

    for number in usual:
        loop.add_signal_handler(number, note, number)
    try:
        yield received
    finally:
        restore()
