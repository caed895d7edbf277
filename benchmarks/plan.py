"""The records that describe a benchmark: who runs, on what, and how the results are shown."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Contender:
    name: str
    module: str  # in benchmarks.contenders
    options: dict[str, Any] = field(default_factory=dict)
    needs: str | None = None  # a package that may not be installed
    ranks: int = 1  # several are each pinned to a share of the cores, under batch scheduling
    devices: int = 1  # how many GPUs it needs, when the run uses GPUs
    one_core: bool = False
    env: dict[str, str] = field(default_factory=dict)
    isolated: bool = False  # run with loopback as its only network
    exempt: bool = False  # keep root's exemption from the memlock limit
    extra: bool = False  # a further setting, which runs only when asked for
    source: Path | None = None  # a folder with another revision of pipeactor
    serial: str | None = None  # for a pipeline: the contender that does its work on one core

    @property
    def ours(self) -> bool:
        return self.name.startswith("pipeactor")


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    best: bool = False  # of all rounds, not their median: what the machine does undisturbed
    ideal: bool = False  # give each pipeline's share of its schedule's ideal

    @property
    def higher_is_better(self) -> bool:
        return self.unit.endswith("/s")


@dataclass(frozen=True)
class Comparison:
    section: str
    title: str
    workload: dict[str, Any]
    contenders: list[Contender]
    metrics: list[Metric]
    # "lead": how many times better each of ours is than each contender.
    # "share": each contender's figure as a percentage of the first one's.
    ratio: Literal["lead", "share"] = "lead"
    once: bool = False  # one round is enough
    cpu_only: bool = False
    tolerance: float = 1e-5  # how far the answers may differ
