"""Decides which tokens run next, and in which pages of the KV cache. No I/O.

Every stage runs the steps in the order in which they were scheduled. So a page counts as written,
or as free again, from the moment at which that is decided here, even while steps are in flight.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeactor.serving.engine.pages import PagePool, digest

DECODE_SIZES = (1, 8, 32)
PREFILL_SIZES = (32, 128)
"""The numbers of tokens for which steps are compiled."""
_FEW = 7  # so many tokens of a prompt are not worth a step of their own


@dataclass(eq=False)
class Generation:
    """One text. Its owner appends to `tokens`, and advances `wanted`.

    Attributes:
        wanted: The first position whose logits the owner has yet to get.
        computed: How many tokens are in the cache, or on their way there.
        reused: How many of them were found there when it first ran.
        turn: The number of its latest step.
    """

    tokens: list[int]
    wanted: int
    computed: int = 0
    reused: int | None = None
    turn: int = 0
    pages: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)

    @property
    def is_prefilling(self) -> bool:
        return self.wanted - self.computed > _FEW

    @property
    def is_decodable(self) -> bool:
        return self.computed < len(self.tokens) and not self.is_prefilling


class TokenBatch(NamedTuple):
    """Tokens that run together.

    A prefill has those of one sequence, and gives no logits. A decode gives each token's.
    """

    is_prefill: bool
    tokens: list[tuple[Generation, int]]
    """Each one's sequence and position."""


class Scheduler:
    """Continuous batching. When pages run out, the newest sequence is preempted."""

    def __init__(self, pages: int, page_size: int, max_sequences: int, stages: int) -> None:
        self.pool, self.page_size = PagePool(pages), page_size
        self._max_sequences, self._stages = max_sequences, stages
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self.preemptions = self.reused_tokens = self._turn = 0
        self._prefilled_last = False

    def add(self, sequence: Generation) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Generation) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def forget_cache(self) -> None:
        """The stages have lost the cache and all steps in flight, so every text is read again."""
        while self.running:
            self._requeue(self.running[-1])
        self.pool = PagePool(self.pool.size)

    def schedule(self) -> TokenBatch | None:
        """The next step. Prefills and decodes take turns, so that a long prompt stalls nobody."""
        self._extend()
        self._admit()
        prefilling = next((each for each in self.running if each.is_prefilling), None)
        ready = sorted((each for each in self.running if each.is_decodable), key=lambda s: s.turn)
        self._turn += 1
        self._prefilled_last = prefilling is not None and not (ready and self._prefilled_last)
        if prefilling is not None and self._prefilled_last:
            left = prefilling.wanted - prefilling.computed
            return TokenBatch(True, self._take(prefilling, _piece(left)))
        if not ready:
            return None
        # A share for each stage keeps them all busy.
        share = len(ready) if prefilling else math.ceil(len(self.running) / self._stages)
        ready = ready[: min(share, DECODE_SIZES[-1])]
        most = DECODE_SIZES[-1] // len(ready)
        return TokenBatch(False, [token for each in ready for token in self._take(each, most)])

    def _take(self, sequence: Generation, most: int) -> list[tuple[Generation, int]]:
        start, size = sequence.computed, self.page_size
        sequence.computed, sequence.turn = min(start + most, len(sequence.tokens)), self._turn
        names = self._names(sequence, sequence.computed)
        for index in range(start // size, len(names)):
            self.pool.name(sequence.pages[index], names[index])
        return [(sequence, position) for position in range(start, sequence.computed)]

    def _names(self, sequence: Generation, length: int) -> list[bytes]:
        """Of the full pages among its first tokens."""
        names, size = sequence.names, self.page_size
        for start in range(len(names) * size, length - size + 1, size):
            names.append(digest(names[-1] if names else b"", sequence.tokens[start : start + size]))
        return names[: length // size]

    def _lacking(self, sequence: Generation) -> int:
        return math.ceil(len(sequence.tokens) / self.page_size) - len(sequence.pages)

    def _extend(self) -> None:
        """Give the running sequences pages for their new tokens, the oldest first."""
        for sequence in list(self.running):
            while sequence.pages and self._lacking(sequence):
                if self.pool.available():
                    sequence.pages.append(self.pool.allocate())
                else:
                    self.preemptions += 1
                    self._requeue(self.running[-1])

    def _admit(self) -> None:
        """One prompt is read at a time, so that the next finds the pages that they share."""
        while self.waiting and len(self.running) < self._max_sequences:
            if any(each.is_prefilling for each in self.running):
                return
            sequence = self.waiting[0]
            found = self.pool.find(self._names(sequence, sequence.wanted))
            new = self._lacking(sequence) - len(found)
            # A spare page for each of the others, or it would soon be preempted.
            if self.pool.available(besides=found) < new + len(self.running):
                return
            self.pool.share(found)
            sequence.pages = found + [self.pool.allocate() for _ in range(new)]
            sequence.computed = len(found) * self.page_size
            if sequence.reused is None:
                sequence.reused = sequence.computed
                self.reused_tokens += sequence.computed
            self.running.append(self.waiting.popleft())

    def _stop(self, sequence: Generation) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _requeue(self, sequence: Generation) -> None:
        self._stop(sequence)
        self.waiting.appendleft(sequence)


def padded_size(count: int, is_prefill: bool) -> int:
    return next(size for size in (PREFILL_SIZES if is_prefill else DECODE_SIZES) if size >= count)


def _piece(left: int) -> int:
    """How many of a prompt's tokens to read now. Much padding costs more than a further step."""
    fitting = [size for size in PREFILL_SIZES if size <= left]
    is_nearly_full = left < PREFILL_SIZES[-1] and padded_size(left, True) - left < PREFILL_SIZES[0]
    return left if is_nearly_full else fitting[-1]
