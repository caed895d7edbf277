"""Draw timelines as SVG: panels of labelled rows of spans, over one time axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from pipeactor.schedules import Schedule, Simulation

COLOURS = {
    "forward": "#7fb8e6",
    "backward": "#f2a65a",
    "input gradient": "#f7d56b",
    "weight gradient": "#83cfa8",
    "forward and backward, fused": "#c9b08f",
    "whole batch": "#5fc4c9",
    "compile": "#bdbdbd",
    "transfer": "#b9a3e3",
    "reduce": "#eda6c9",
    "update": "#e6786e",
}
_INK = "#222222"
_FONT_SIZE = 12
_LABEL_SIZE = 10
_GLYPH_WIDTH = 0.64  # Of the font size. SVG cannot measure text, so this errs on the wide side.
_MARGIN = 14
_ROW_HEIGHT = 22
_ROW_PITCH = 25
_TITLE_HEIGHT = 32
_AXIS_HEIGHT = 24
_LEGEND_PITCH = 20


class Bar(NamedTuple):
    """A stretch of time, drawn in the colour of its `kind`, and darker if `shaded`."""

    start: float
    end: float
    kind: str
    label: str = ""
    shaded: bool = False


class Row(NamedTuple):
    """A labelled line of bars."""

    label: str
    spans: Sequence[Bar]


class Arrow(NamedTuple):
    """From a moment in one row to a moment in another. Rows are indices within the panel."""

    from_row: int
    from_time: float
    to_row: int
    to_time: float


class Panel(NamedTuple):
    """Rows under one heading, with the arrows between them."""

    title: str
    rows: Sequence[Row]
    arrows: Sequence[Arrow] = ()


@dataclass(frozen=True)
class _Axis:
    start: float
    end: float
    left: float
    right: float

    def x(self, time: float) -> float:
        return self.left + (time - self.start) / (self.end - self.start) * (self.right - self.left)

    def ticks(self) -> list[float]:
        """Round times, at least about 80 pixels apart."""
        least = (self.end - self.start) * 80 / (self.right - self.left)
        power = 10 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
        first, last = math.ceil(self.start / step), math.floor(self.end / step)
        return [index * step for index in range(first, last + 1)]


def simulated_panel(title: str, schedule: Schedule, simulation: Simulation) -> Panel:
    """One row per stage, labelled by microbatch. Every second chunk of a stage is shaded."""
    rows = []
    for stage, timed in enumerate(simulation.spans):
        shaded = [piece for piece, at in enumerate(schedule.piece_stages) if at == stage][1::2]
        spans = [
            Bar(start, end, kind.value, str(microbatch), piece in shaded)
            for (kind, piece, microbatch), start, end in timed
        ]
        rows.append(Row(f"stage {stage}", spans))
    return Panel(title, rows)


def draw(panels: Sequence[Panel], *, unit: str = "", width: int = 1100) -> str:
    """Return an SVG document, to be saved as UTF-8. `unit` follows each number on the time axis.

    The axis includes time 0, so give times relative to the start. A label that does not fit its
    span shows only as a tooltip.
    """
    rows = [row for panel in panels for row in panel.rows]
    spans = [span for row in rows for span in row.spans]
    for span in spans:
        _check(span)
    times = [0.0, *(time for span in spans for time in (span.start, span.end))]
    times += [time for panel in panels for a in panel.arrows for time in (a.from_time, a.to_time)]
    left = _MARGIN + max((_text_width(row.label) for row in rows), default=0) + 8
    right = max(width - 2 * _MARGIN, left + 200)
    first, last = min(times), max(times)
    axis = _Axis(first, last if last > first else first + 1, left, right)

    body: list[str] = []
    top = 0
    for panel in panels:
        body += _panel(panel, axis, top)
        top += _TITLE_HEIGHT + _ROW_PITCH * len(panel.rows)
    body += _time_axis(axis, top + 4, unit)
    legend, bottom = _legend({span.kind for span in spans}, axis, top + _AXIS_HEIGHT + 12)
    size = f'width="{right + 2 * _MARGIN:.0f}" height="{bottom:.0f}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
            f'viewBox="0 0 {right + 2 * _MARGIN:.0f} {bottom:.0f}" '
            f'font-family="sans-serif" font-size="{_FONT_SIZE}" fill="{_INK}">',
            '<marker id="head" markerWidth="7" markerHeight="6" refX="7" refY="3" orient="auto">'
            '<path d="M0 0L7 3L0 6z"/></marker>',
            f'<rect {size} fill="#ffffff"/>',
            *body,
            *legend,
            "</svg>\n",
        ]
    )


def _check(span: Bar) -> None:
    if span.kind not in COLOURS:
        raise ValueError(f"a span's kind must be one of {list(COLOURS)}, not {span.kind!r}")
    if not -math.inf < span.start <= span.end < math.inf:
        raise ValueError(f"a span must have finite times and not end before it starts: {span}")


def _panel(panel: Panel, axis: _Axis, top: float) -> Iterator[str]:
    yield _text(_MARGIN, top + _TITLE_HEIGHT - 9, panel.title, 'font-weight="bold"')
    tops = [top + _TITLE_HEIGHT + _ROW_PITCH * index for index in range(len(panel.rows))]
    for row, y in zip(panel.rows, tops, strict=True):
        yield _text(_MARGIN, y + 15, row.label)
        yield f"<rect {_box(axis.left, y, axis.right - axis.left, _ROW_HEIGHT, '#f4f4f4')}/>"
        # Long spans go first, so that they do not hide the spans that they contain.
        for span in sorted(row.spans, key=lambda span: span.start - span.end):
            yield _span(span, axis, y)
    for arrow in panel.arrows:
        if not (0 <= arrow.from_row < len(tops) and 0 <= arrow.to_row < len(tops)):
            raise ValueError(f"panel {panel.title!r} has {len(tops)} rows, and {arrow}")
        y1, y2 = (tops[row] + _ROW_HEIGHT / 2 for row in (arrow.from_row, arrow.to_row))
        x1, x2 = axis.x(arrow.from_time), axis.x(arrow.to_time)
        yield (
            f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{_INK}" '
            'stroke-width="0.7" opacity="0.7" marker-end="url(#head)"/>'
        )


def _span(span: Bar, axis: _Axis, y: float) -> str:
    x = axis.x(span.start)
    length = axis.x(span.end) - x
    colour = _darken(COLOURS[span.kind]) if span.shaded else COLOURS[span.kind]
    box = _box(x, y, max(length - 1, 0.8 * length, 0.5), _ROW_HEIGHT, colour)
    tooltip = f"{span.kind} {span.label}".strip() + f": {span.start:g} to {span.end:g}"
    drawn = f"<rect {box}><title>{escape(tooltip)}</title></rect>"
    if span.label and _text_width(span.label, _LABEL_SIZE) <= length:
        style = f'font-size="{_LABEL_SIZE}" text-anchor="middle"'
        drawn += _text(x + (length - 1) / 2, y + 15, span.label, style)
    return drawn


def _time_axis(axis: _Axis, y: float, unit: str) -> Iterator[str]:
    yield f'<path d="M{axis.left:.1f} {y}H{axis.right:.1f}" stroke="{_INK}"/>'
    for time in axis.ticks():
        yield f'<path d="M{axis.x(time):.1f} {y}v4" stroke="{_INK}"/>'
        yield _text(axis.x(time), y + 17, f"{time:g} {unit}".strip(), 'text-anchor="middle"')


def _legend(kinds: set[str], axis: _Axis, y: float) -> tuple[list[str], float]:
    """Return the entries for the kinds in use, and the bottom of the picture."""
    entries = []
    x = axis.left
    for kind, colour in COLOURS.items():
        if kind not in kinds:
            continue
        length = 17 + _text_width(kind)
        if x + length > axis.right:
            x, y = axis.left, y + _LEGEND_PITCH
        entries += [f"<rect {_box(x, y, 12, 12, colour)}/>", _text(x + 17, y + 10, kind)]
        x += length + 12
    return entries, y + 12 + _MARGIN


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}'.rstrip() + f">{escape(text)}</text>"


def _text_width(text: str, size: int = _FONT_SIZE) -> float:
    return len(text) * size * _GLYPH_WIDTH


def _darken(colour: str) -> str:
    return "#" + bytes(round(0.8 * channel) for channel in bytes.fromhex(colour[1:])).hex()
