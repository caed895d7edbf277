"""What shares a CPU stage's memory with its arrays: the programs, the compiler and the allocator.

The constants are fitted to the peaks that `benchmarks.planner` measures.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

USUALLY_KEPT, AT_MOST_KEPT = 0.25, 0.3
"""What glibc keeps for reuse, if it may, as a share of what the passes allocate.

Left alone it can keep 0.9, so a stage trims it whenever it nears its budget.
"""
UNCOUNTED = 16 << 20
"""What loading leaves, and kernels allocate for themselves. A stage trims so much earlier."""
_USUALLY_STRANDED = 0.6
_MANY_BYTES, _KEPT_BEYOND = 200 << 20, 0.05  # most of any more are arrays of sizes that recur
_PROGRAM_BYTES, _PROGRAM_BYTES_PER_OPERATION = 28 << 20, 290 << 10
_COMPILER_BYTES, _COMPILER_BYTES_PER_OPERATION = 10 << 20, 330 << 10
_COPIES_OF_A_LOOP = 1.6  # it is split where recomputing ends
_CODE_TO_RECOMPUTE = 0.3
_FUSIONS_OF_A_KERNEL, _SHARE_OF_A_REPEAT = 2.5, 0.2  # XLA makes code for equal fusions once


def operations(code: Any, loop_code: Any, recomputed: Any, kernels: int) -> Any:
    """How many are compiled for a chunk that recomputes this share of its blocks.

    `kernels` is the number of different operations in the whole model.
    """
    repeats = np.maximum(code - _FUSIONS_OF_A_KERNEL * kernels, 0)
    code = code - (1 - _SHARE_OF_A_REPEAT) * repeats
    return (code + _COPIES_OF_A_LOOP * loop_code) * (1 - _CODE_TO_RECOMPUTE * (1 - recomputed))


def kept(share: float, passing: Any, scratch: Any, between: Any) -> Any:
    """By the allocator, if the passes hold `passing` bytes and the update needs `between`."""
    # The update's large arrays do not fit where the many small residuals were.
    stranded = np.maximum(np.minimum(between, passing) - scratch, 0)
    most = np.maximum(passing, between)
    if share != USUALLY_KEPT:
        return share and share * most + stranded + UNCOUNTED
    beyond = np.maximum(most - _MANY_BYTES, 0)
    return share * (most - beyond) + _KEPT_BEYOND * beyond + _USUALLY_STRANDED * stranded


def overhead(code: Sequence[Any], arrays: Any, unused: Any, devices: int) -> Any:
    """For each device. The compiler is done before the passes make their `arrays`."""
    programs = _PROGRAM_BYTES + _PROGRAM_BYTES_PER_OPERATION * sum(code)
    compiler = _COMPILER_BYTES + _COMPILER_BYTES_PER_OPERATION * functools.reduce(np.maximum, code)
    return programs / devices + np.maximum(compiler / devices - arrays, unused)
