"""Finding the user's own line in a stack."""

from __future__ import annotations

import inspect
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn

_OURS = (str(Path(inspect.getfile(jax)).parent), str(Path(__file__).parents[1]), "<")
_LIBRARIES = (*_OURS, *(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")))


def line(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line that is the user's, or else that of a library other than JAX."""

    def outside(folders: tuple[str, ...]) -> list[traceback.FrameSummary]:
        inside = tuple(folder if folder == "<" else f"{folder}/" for folder in folders)
        return [frame for frame in frames if not frame.filename.startswith(inside)]

    return "".join(traceback.format_list((outside(_LIBRARIES) or outside(_OURS))[-1:]))


def line_of(eqns: Sequence[JaxprEqn]) -> str:
    """The line that made the last of `eqns`, each of which is in the body of the one before."""
    stacks: list[Any] = [eqn.source_info.traceback for eqn in eqns]
    frames = [frame for stack in stacks if stack is not None for frame in stack.frames[::-1]]
    return line([traceback.FrameSummary(f.file_name, f.line_num, f.function_name) for f in frames])
