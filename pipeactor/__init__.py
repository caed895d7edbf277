"""Pipeline-parallel training and inference for JAX, across processes and hosts.

Each export is imported on first use, so that `pipeactor doctor` runs where JAX does not.
"""

import gc
import importlib
import importlib.util
from typing import TYPE_CHECKING

from pipeactor.version import __version__ as __version__

__all__ = [
    "CheckpointError",
    "External",
    "Group",
    "InProcess",
    "Layer",
    "Local",
    "Microbatches",
    "Model",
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
    "blocking",
    "boundary",
    "explain",
    "open_safetensors",
    "spawn",
]

_MODULES = {
    "CheckpointError": "pipeactor.errors",
    "External": "pipeactor.launch.external",
    "Group": "pipeactor.transport.collectives.group",
    "InProcess": "pipeactor.stage.in_process",
    "Layer": "pipeactor.core.layer",
    "Local": "pipeactor.launch.local",
    "Microbatches": "pipeactor.train.caller.batches",
    "Model": "pipeactor.frontend.model",
    "Pipeline": "pipeactor.api.pipeline",
    "PipelineClosed": "pipeactor.errors",
    "PipelineError": "pipeactor.errors",
    "Ray": "pipeactor.launch.ray",
    "Shared": "pipeactor.core.layer",
    "StageError": "pipeactor.errors",
    "StageLost": "pipeactor.errors",
    "StageTimeout": "pipeactor.errors",
    "Topology": "pipeactor.core.topology",
    "Trainer": "pipeactor.api.trainer",
    "balance": "pipeactor.api.balance",
    "boundary": "pipeactor.frontend.boundary",
    "explain": "pipeactor.api.explain",
    "open_safetensors": "pipeactor.checkpoint.safetensors.reader",
    "spawn": "pipeactor.api.spawning",
}

if TYPE_CHECKING:
    from pipeactor import blocking
    from pipeactor.api.balance import balance
    from pipeactor.api.explain import explain
    from pipeactor.api.pipeline import Pipeline
    from pipeactor.api.spawning import spawn
    from pipeactor.api.trainer import Trainer
    from pipeactor.checkpoint.safetensors.reader import open_safetensors
    from pipeactor.core.layer import Layer, Shared
    from pipeactor.core.topology import Topology
    from pipeactor.errors import (
        CheckpointError,
        PipelineClosed,
        PipelineError,
        StageError,
        StageLost,
        StageTimeout,
    )
    from pipeactor.frontend.boundary import boundary
    from pipeactor.frontend.model import Model
    from pipeactor.launch.external import External
    from pipeactor.launch.local import Local
    from pipeactor.launch.ray import Ray
    from pipeactor.stage.in_process import InProcess
    from pipeactor.train.caller.batches import Microbatches
    from pipeactor.transport.collectives.group import Group
else:  # hidden from type checkers, which would accept any name

    def _import(module: str) -> object:
        """An import makes no garbage, and searching all of JAX for some would take as long."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            return importlib.import_module(module)
        finally:
            if collecting:
                gc.enable()

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            globals()[name] = getattr(_import(_MODULES[name]), name)
            return globals()[name]
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return _import(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
