"""The schedules by name, and where each puts the model's chunks."""

import functools

from pipeactor.core import checks
from pipeactor.plan.schedules import orders
from pipeactor.plan.schedules.actions import Schedule
from pipeactor.plan.validate import validate

_ORDERS = {
    "gpipe": orders.gpipe,
    "1f1b": orders.one_forward_one_backward,
    "interleaved": orders.interleaved,
    "zb-h1": orders.zero_bubble_h1,
    "zb-h2": orders.zero_bubble_h2,
    "zb-v": orders.zero_bubble_v,
    "dualpipe-v": orders.dualpipe_v,
    "v-half": orders.v_half,
}
_V_SHAPED = ("zb-v", "dualpipe-v", "v-half")
NAMES = tuple(_ORDERS)
HANDICAPS = {
    "1f1b": 1.0,
    "zb-h1": 1.05,
    "zb-h2": 1.06,
    **dict.fromkeys(("zb-v", "dualpipe-v", "v-half", "interleaved"), 1.1),
}
"""The planner's choices, and how much faster each must promise to be, as it compiles more.

A split backward pass also loses more of the CPU's cache than the estimate counts.
"""


def piece_stages(name: str, stages: int, chunks: int | None = None) -> tuple[int, ...]:
    """Return the stage that holds each chunk of the model, in model order."""
    chunks = _chunks(name, chunks)
    down = tuple(range(checks.integer("stages", stages)))
    return down + down[::-1] if name in _V_SHAPED else down * chunks


def build(name: str, stages: int, microbatches: int, chunks: int | None = None) -> Schedule:
    """Return the named schedule, validated. Equal arguments give the same object."""
    chunks = _chunks(name, chunks)
    return _build(
        name, checks.integer("stages", stages), checks.integer("microbatches", microbatches), chunks
    )


@functools.lru_cache(maxsize=128)
def _build(name: str, stages: int, microbatches: int, chunks: int) -> Schedule:
    order = _ORDERS[name]
    actions = tuple(tuple(order(stage, stages, microbatches, chunks)) for stage in range(stages))
    schedule = Schedule(name, actions, piece_stages(name, stages, chunks), microbatches)
    validate(schedule)
    return schedule


def _chunks(name: str, chunks: int | None) -> int:
    """Check the schedule's name, and return its number of chunks per stage."""
    if not isinstance(name, str) or name not in NAMES:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"schedule must be one of {', '.join(map(repr, NAMES))}, not {name!r}")
    default = 2 if name in ("interleaved", *_V_SHAPED) else 1
    if chunks is None:
        return default
    chunks = checks.integer("chunks", chunks)
    if name != "interleaved" and chunks != default:
        raise ValueError(
            f"chunks must be {default} under schedule {name!r}, not {chunks}; "
            "only 'interleaved' takes other values"
        )
    return chunks
