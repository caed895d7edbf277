"""How the stages' memory is divided between the weights and the KV cache."""

from __future__ import annotations

import math
from typing import Any

from pipeactor.api.budgets import is_list
from pipeactor.api.explanation import Explanation
from pipeactor.core.sizes import as_bytes, in_units
from pipeactor.serving.engine.paged_model import PagedModel

_LEAST_DEFAULT = 1 << 30
_DEFAULT_SHARE = 0.25


class CacheSize:
    """The cache that is asked for. A default one shrinks to what the stages have room for."""

    def __init__(
        self,
        paged: PagedModel,
        max_length: int,
        context: int | None,
        cache_memory: int | str | None,
        max_sequences: int,
    ) -> None:
        if context is not None and not 2 <= context <= max_length:
            raise ValueError(f"the context must be from 2 to {max_length} tokens, not {context}")
        self._paged, self._max_length, self._context = paged, max_length, context
        self._least = math.ceil((context or 2) / paged.page_size)
        if cache_memory is None:
            size = max(_LEAST_DEFAULT, int(_DEFAULT_SHARE * paged.weight_bytes))
            useful = max_sequences * math.ceil((context or max_length) / paged.page_size)
            self._wanted = max(self._least, min(size // paged.page_bytes, useful))
            return
        self._wanted = as_bytes("cache_memory", cache_memory) // paged.page_bytes
        if self._wanted < self._least:
            raise ValueError(
                f"a cache of {cache_memory} is too small for one text of {context or 2} tokens, "
                f"which takes {in_units(self._least * paged.page_bytes)}"
            )
        self._least = self._wanted

    def context(self, pages: int | None = None) -> int:
        """The most tokens of one text."""
        room = (pages or self._wanted) * self._paged.page_size
        return self._context or min(self._max_length, room)

    @property
    def weights_share(self) -> float:
        """Of any stage's memory, since each layer's pages lie with its weights."""
        weights = self._paged.weight_bytes or 1
        return 1 / (1 + max(self._least * self._paged.page_bytes / weights, _DEFAULT_SHARE))

    def for_weights(self, memory: Any) -> Any:
        """The part of `memory` that the planner gets."""
        if memory is None or is_list(memory):
            return memory and [self.for_weights(each) for each in memory]
        return max(1, int(as_bytes("memory", memory) * self.weights_share))

    def pages(self, plan: Explanation, memory: Any) -> int:
        """How many to allocate. The plan's state is one page."""
        pages = self._wanted
        for number, stage in enumerate(plan.stages):
            given = memory[number] if is_list(memory) else memory
            budget = stage.budget_bytes if given is None else as_bytes("memory", given)
            if budget is None or not stage.state_bytes:
                continue
            room = max(0, budget - stage.peak_bytes)
            pages = min(pages, room // stage.state_bytes)
            if pages < self._least:
                raise ValueError(
                    f"the weights leave {in_units(room)} on stage {number}, but its part of the "
                    f"cache needs {in_units(self._least * stage.state_bytes)}; give it more "
                    "memory, or ask for a smaller cache or context"
                )
        return pages
