"""The demo's training loop, and text sampled through the same trainer."""

import asyncio
import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pipeactor.api.trainer import Trainer

CONTEXT = 32
ROWS = 48
SAMPLE_BYTES = 240
TEMPERATURE = 0.5
_LINE_WIDTH = 50  # covers a longer line that was drawn before


def batch_for(text: bytes, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Random windows of the text. They depend on the step alone, so a resumed run sees the same."""
    starts = np.random.default_rng(step).integers(len(text) - CONTEXT, size=(ROWS, 1))
    windows = np.frombuffer(text, np.uint8)[starts + np.arange(CONTEXT + 1)].astype(np.int32)
    return windows[:, :-1], windows[:, 1:]


async def train(trainer: Trainer, text: bytes, steps: int, stop_signals: list[int]) -> None:
    """Train until `steps` are done in all, or `stop_signals` is no longer empty."""
    losses: list[float] = []
    compiled_at, shown_at, rate = 0.0, -math.inf, ""
    # A terminal's line is redrawn; a log file gets a new one now and then.
    interval, width, ending = (0.1, _LINE_WIDTH, "\r") if sys.stderr.isatty() else (5.0, 0, "\n")
    while trainer.step_count < steps and not stop_signals:
        losses.append(float((await trainer.step(*batch_for(text, trainer.step_count))).loss))
        now = time.perf_counter()
        if len(losses) == 1:
            compiled_at = now
        else:
            rate = f", {(len(losses) - 1) * ROWS * CONTEXT / (now - compiled_at):,.0f} tokens/s"
        is_last = trainer.step_count == steps or stop_signals
        if is_last or now - shown_at >= interval:
            shown_at = now
            line = f"Step {trainer.step_count}/{steps}: loss {losses[-1]:.3f}{rate}"
            print(line.ljust(width), end="\n" if is_last else ending, file=sys.stderr, flush=True)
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
