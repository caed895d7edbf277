"""A plan as users see it: what each stage holds, does and needs."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeactor.api.explain_rows import Verdict
from pipeactor.core.sizes import in_units
from pipeactor.frontend.layout import ParamLayout
from pipeactor.frontend.partitioned_model import PartitionedModel
from pipeactor.plan.estimate import Memory
from pipeactor.plan.partition import Partition
from pipeactor.plan.strategy import Strategy

_COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#999999")


@dataclass(frozen=True)
class Stage:
    """One stage of a plan. Its memory is that of each of its devices.

    Attributes:
        work: Its share of the model's work.
        param_bytes: The size of the weights that it holds, the frozen and the tied ones included.
        sent_bytes: What it sends to later stages for the example.
        leaves: The paths of the parameters that it holds, whole or in part.
        busy: The share of a step in which it works, at its speed.
        peak_bytes: The most that it holds above an idle process. `memory` has that by kind.
        budget_bytes: What it may hold, if that is known.
        state_bytes: The size of its part of a `Model`'s state, which each sequence has again.
        recomputed: The share of its activations that it recomputes, of those that it could.
    """

    work: float
    param_bytes: int
    sent_bytes: int
    leaves: list[str]
    busy: float
    peak_bytes: int
    memory: dict[str, int]
    budget_bytes: int | None
    state_bytes: int
    recomputed: float


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a model is cut and run. It prints as a table, and a notebook shows it with bars.

    Attributes:
        step: For training, how a step runs: in "one pass", in "two phases" or on the "whole batch".
        reason: Why, with the line in which the rows first mix.
        schedule, microbatches: For training. Each replica has that many.
        loss_slices: In how many slices the head and the loss take a microbatch's tokens.
        bubble: The share of a step in which the average stage is idle.
    """

    stages: list[Stage]
    step: str | None = None
    reason: str | None = None
    schedule: str | None = None
    microbatches: int | None = None
    loss_slices: int = 1
    bubble: float = 0.0
    shows_memory: bool = field(default=True, compare=False)

    def __repr__(self) -> str:
        tables = [self._cut(), self._memory()] if self.shows_memory else [self._cut()]
        return "\n".join(["\n\n".join(map(_as_text, tables)), *self._notes()])

    def _repr_html_(self) -> str:
        widest = max(max(s.peak_bytes, s.budget_bytes or 0) for s in self.stages)
        times = ["time", *(_bar([("busy", s.busy)], 1) for s in self.stages)]
        sizes = ["against the budget"] + [
            _bar(
                [(k, n / widest) for k, n in s.memory.items()], (s.budget_bytes or widest) / widest
            )
            for s in self.stages
        ]
        pairs = zip(Memory._fields, _COLOURS, strict=True)
        legend = " ".join(f'<span style="color:{c}">&#9632;</span>&nbsp;{k}' for k, c in pairs)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return (
            f"{_as_html(self._cut(), times)}{_as_html(self._memory(), sizes)}<p>{legend}</p>{notes}"
        )

    def _cut(self) -> list[list[str]]:
        rows = [["stage", "work", "weights", "sends", "leaves"]]
        for number, stage in enumerate(self.stages):
            sizes = map(in_units, (stage.param_bytes, stage.sent_bytes))
            rows.append([str(number), f"{stage.work:.1%}", *sizes, _abridged(stage.leaves)])
        return rows

    def _memory(self) -> list[list[str]]:
        kinds = [kind for kind in Memory._fields if any(s.memory[kind] for s in self.stages)]
        rows = [["stage", "busy", "recomputed", *kinds, "peak", "budget"]]
        for number, stage in enumerate(self.stages):
            sizes = map(in_units, [*map(stage.memory.__getitem__, kinds), stage.peak_bytes])
            budget = "unknown" if stage.budget_bytes is None else in_units(stage.budget_bytes)
            rows.append(
                [str(number), f"{stage.busy:.0%}", f"{stage.recomputed:.0%}", *sizes, budget]
            )
        return rows

    def _notes(self) -> list[str]:
        notes = []
        if self.schedule and self.shows_memory:
            sliced = f", the loss in {self.loss_slices} slices" * (self.loss_slices > 1)
            count = f"{self.microbatches} microbatch{'es' * (self.microbatches != 1)}"
            notes.append(f"schedule: {self.schedule}, {count}{sliced}; bubble: {self.bubble:.1%}")
        return [*notes, f"step: {self.step}, since {self.reason}"] if self.step else notes


def explanation(
    strategy: Strategy,
    model: PartitionedModel,
    partition: Partition,
    layout: ParamLayout,
    trains: bool,
    verdict: Verdict | None = None,
) -> Explanation:
    works = [each.work for each in strategy.stages]
    stages = []
    for number, (estimate, work) in enumerate(zip(strategy.stages, works, strict=True)):
        layers, sent = partition.layers_on(number), model.sent_bytes(partition, number)
        held = (
            each.nbytes(part)
            for each in (layout, *model.closed_layouts)
            for part in {part for layer in layers for part in each.parts[layer]}
        )
        budget, state = estimate.device.memory, model.layouts.state
        stages.append(
            Stage(
                work / sum(works) if sum(works) else 1 / len(works),
                sum(held),
                round(estimate.sent_bytes) if sent is None else sent,
                layout.paths(layers),
                estimate.seconds / (strategy.seconds or 1),
                int(estimate.memory.total),
                {kind: int(size) for kind, size in estimate.memory._asdict().items()},
                None if budget == math.inf else int(budget),
                sum(state.nbytes(p) for i in layers for p in state.parts[i]) if state else 0,
                estimate.recomputed,
            )
        )
    if not trains:
        return Explanation(stages, bubble=strategy.bubble)
    how = strategy.schedule, strategy.microbatches, strategy.settings[-1].loss_slices
    step, reason = verdict or (None, None)
    return Explanation(stages, step, reason, *how, strategy.bubble)


def _as_text(rows: Sequence[Sequence[str]]) -> str:
    """The paths of leaves are long, so they are not padded."""
    widths = [max(map(len, column)) * (column[0] != "leaves") for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _as_html(rows: Sequence[Sequence[str]], bars: Sequence[str]) -> str:
    lines = []
    for i, (row, bar) in enumerate(zip(rows, bars, strict=True)):
        tag = "td" if i else "th"
        cells = (f"<{tag}>{cell}</{tag}>" for cell in (*map(html.escape, row), bar))
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return f"<table>{''.join(lines)}</table>"


def _bar(parts: Sequence[tuple[str, float]], limit: float) -> str:
    """Its parts and its frame have these shares of the column."""
    boxes = "".join(
        f'<div title="{kind}" style="flex:none;width:{200 * share:.1f}px;background:{hue}"></div>'
        for (kind, share), hue in zip(parts, _COLOURS, strict=False)
    )
    frame = f"display:flex;height:1em;width:{200 * limit:.1f}px;outline:1px solid #888"
    return f'<div style="{frame}">{boxes}</div>'


def _abridged(paths: Sequence[str]) -> str:
    if len(paths) <= 2:
        return ", ".join(paths) or "none"
    return f"{len(paths)}: {paths[0]} ... {paths[-1]}"
