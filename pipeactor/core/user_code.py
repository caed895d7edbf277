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

Frames = Sequence[traceback.FrameSummary]


def outside_jax(frames: Frames) -> Frames:
    """The frames of the user's code and of libraries other than JAX and this one."""
    return _outside(_OURS, frames)


def innermost(frames: Frames) -> traceback.FrameSummary | None:
    """The innermost frame that is the user's, or else that of a library other than JAX."""
    found = _outside(_LIBRARIES, frames) or outside_jax(frames)
    return found[-1] if found else None


def line(frames: Frames) -> str:
    """The `innermost` frame, as a traceback shows it."""
    frame = innermost(frames)
    return "".join(traceback.format_list([frame] if frame else []))


def line_of(eqns: Sequence[JaxprEqn]) -> str:
    """The line that made the last of `eqns`, each of which is in the body of the one before."""
    return line([frame for eqn in eqns for frame in frames_of(eqn.source_info.traceback)])


def frames_of(stack: Any) -> Frames:
    """The frames of one of XLA's tracebacks, or of None, from the outermost."""
    return [
        traceback.FrameSummary(f.file_name, f.line_num, f.function_name, lookup_line=False)
        for f in ([] if stack is None else stack.frames[::-1])
    ]


def _outside(folders: tuple[str, ...], frames: Frames) -> Frames:
    inside = tuple(folder if folder == "<" else f"{folder}/" for folder in folders)
    return [frame for frame in frames if not frame.filename.startswith(inside)]
