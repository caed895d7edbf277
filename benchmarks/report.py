"""Medians, ranges and ratios: first as data, then as Markdown tables."""

import math
import os
import platform
import statistics
import textwrap
from importlib import metadata
from typing import Any

from benchmarks.ideal import ideal_speedup
from benchmarks.machine import processor
from benchmarks.plan import Metric
from benchmarks.runner import Outcome
from pipeactor.version import __version__

Json = dict[str, Any]


def describe_machine(gpus: list[str]) -> Json:
    installed = {package.name: package.version for package in metadata.distributions()}
    peers = ("jax", "torch", "ray", "spectrax-lib", "transformers")
    return {
        "processor": processor(),
        "cores": len(os.sched_getaffinity(0)),
        "gpus": len(gpus),
        "python": platform.python_version(),
        "pipeactor": __version__,
    } | {name: installed[name] for name in peers if name in installed}


def summarise(outcome: Outcome) -> Json:
    comparison, records = outcome.comparison, outcome.records
    return {
        "section": comparison.section,
        "title": comparison.title,
        "processor": processor(),
        "finished": outcome.finished,
        "workload": comparison.workload,
        "ratio": comparison.ratio,
        "metrics": {m.name: _summarise_metric(outcome, m) for m in comparison.metrics},
        "answers": {name: r.results[0].answer for name, r in records.items() if r.results},
        "disagreements": outcome.disagreements,
        "skipped": {name: r.skipped for name, r in records.items() if r.skipped},
        "failed": {name: r.failed for name, r in records.items() if r.failed},
    }


def _summarise_metric(outcome: Outcome, metric: Metric) -> Json:
    rows: Json = {}
    for name, record in outcome.records.items():
        values = [r.metrics[metric.name] for r in record.results if metric.name in r.metrics]
        if values:
            best = max(values) if metric.higher_is_better else min(values)
            figure = best if metric.best else statistics.median(values)
            rows[name] = {"figure": figure, "rounds": values}
    contenders = outcome.comparison.contenders
    share = outcome.comparison.ratio == "share"
    subjects = [c.name for c in contenders[:1]] if share else [c.name for c in contenders if c.ours]
    for row in rows.values():
        row["ratios"] = {
            name: (row["figure"] / rows[name]["figure"])
            ** (-1 if metric.higher_is_better and not share else 1)
            for name in subjects
            if name in rows and len(rows) > 1
        }
    for each in contenders if metric.ideal else []:
        if each.name in rows and each.serial in rows:
            speedup = rows[each.serial]["figure"] / rows[each.name]["figure"]
            speedup **= -1 if metric.higher_is_better else 1
            ideal = ideal_speedup(each, outcome.comparison.workload)
            rows[each.name] |= {"ideal speed-up": ideal, "share of ideal": speedup / ideal}
    return {"unit": metric.unit, "contenders": rows}


def render(summary: Json) -> str:
    parts = [f"## {summary['title']}", f"Measured on {summary['processor']}."]
    if not summary["finished"]:
        parts.append("Interrupted: these are the rounds that had ended.")
    parts += [
        _table(name, metric, share=summary["ratio"] == "share")
        for name, metric in summary["metrics"].items()
        if metric["contenders"]
    ]
    if summary["disagreements"]:
        parts += [f"WRONG: {problem}" for problem in summary["disagreements"]]
    elif len(summary["answers"]) > 1:
        parts.append(f"All {len(summary['answers'])} contenders computed the same result.")
    parts += [f"Skipped {name}: {why}" for name, why in summary["skipped"].items()]
    parts += [
        f"FAILED {name}:\n{textwrap.indent(why, '    ')}" for name, why in summary["failed"].items()
    ]
    return "\n\n".join(parts)


def _table(name: str, metric: Json, share: bool) -> str:
    rows = metric["contenders"]
    subjects = next(iter(rows.values()))["ratios"]
    heading = "share of {}" if share else "lead of {}"
    ideal = ["share of ideal"] if any("share of ideal" in row for row in rows.values()) else []
    lines = [[name, metric["unit"], "range", *map(heading.format, subjects), *ideal]]
    for contender, row in rows.items():
        spread = f"{_figure(min(row['rounds']))} to {_figure(max(row['rounds']))}"
        ratios = [f"{r:.1%}" if share else f"{r:.2f}x" for r in row["ratios"].values()]
        ratios += [f"{row[key]:.0%}" if key in row else "" for key in ideal]
        lines.append([contender, _figure(row["figure"]), spread, *ratios])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) + " |"
        for label, *cells in lines
    )


def _figure(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"
