"""Pipeline-parallel training and inference for JAX, across processes and hosts."""

from pipeactor.balance import balance
from pipeactor.caller.batches import Microbatches
from pipeactor.comm.group import Group
from pipeactor.errors import (
    CheckpointError,
    PipelineClosed,
    PipelineError,
    StageError,
    StageLost,
    StageTimeout,
)
from pipeactor.launch.external import External
from pipeactor.launch.in_process import InProcess
from pipeactor.launch.local import Local
from pipeactor.launch.ray import Ray
from pipeactor.layer import Layer, Shared
from pipeactor.pipeline import Pipeline
from pipeactor.spawning import spawn
from pipeactor.topology import Topology
from pipeactor.trainer import Trainer
from pipeactor.version import __version__ as __version__

__all__ = [
    "CheckpointError",
    "External",
    "Group",
    "InProcess",
    "Layer",
    "Local",
    "Microbatches",
    "Pipeline",
    "PipelineClosed",
    "PipelineError",
    "Ray",
    "Shared",
    "StageError",
    "StageLost",
    "StageTimeout",
    "Topology",
    "Trainer",
    "balance",
    "spawn",
]
