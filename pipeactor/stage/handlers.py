"""The table from each kind of request to the feature that handles it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from pipeactor.checkpoint import arguments
from pipeactor.checkpoint.stage.checkpointer import StageCheckpointer
from pipeactor.checkpoint.stage.transactions import RestoreTransaction, SaveThread, SaveTransaction
from pipeactor.compute import memory
from pipeactor.compute.placement import Placement
from pipeactor.core import pickling, settings
from pipeactor.core.failure import blame
from pipeactor.frontend.train_config import TrainConfig
from pipeactor.inference.batcher import Batcher
from pipeactor.inference.stage import CallRunner
from pipeactor.params import remote_arrays
from pipeactor.params import stage as assigning
from pipeactor.plan.strategy import ChunkSettings
from pipeactor.protocol import messages as m
from pipeactor.protocol.commit import Transaction
from pipeactor.protocol.events import Outgoing
from pipeactor.runtime.stage import replication
from pipeactor.runtime.stage.session import Session, done
from pipeactor.runtime.stage.stage_model import StageModel
from pipeactor.stage.rank_program import RankProgram
from pipeactor.stage.world import World
from pipeactor.train.stage.training import Training
from pipeactor.train.stage.transaction import StepTransaction
from pipeactor.transport.codec import payload as payloads
from pipeactor.transport.codec.payload import Payload
from pipeactor.warmup import stage as warmup

Handler = Callable[[Session, Any, Any], Outgoing | None]


class Handlers:
    """A rank's model, and its handlers of requests.

    `by_type` has a handler for each request that the rank can serve so far.

    `shelf` holds the objects that a caller in the same process hands over unpickled.
    """

    _model: StageModel
    _checkpoints: StageCheckpointer

    def __init__(self, world: World, shelf: Mapping[int, Any]) -> None:
        self._world, self._shelf = world, shelf
        self._config: TrainConfig | None = None
        self._training: Training | None = None
        self._is_frugal = False
        self._thread_settings = contextlib.ExitStack()
        self._writer = self._new_writer()
        self.calls: CallRunner | None = None
        self.batcher: Batcher | None = None
        self.program: RankProgram | None = None
        self.by_type: dict[type, Handler] = {
            m.Reserve: lambda session, request, _: done(request, world.reserve()),
            m.Setup: self._setup,
            m.Spawn: self._spawn,
            m.Measure: self._measure,
            m.Load: self._load,
            m.Finalize: self._finalize,
            m.WarmUp: self._warm_up,
            m.AnalyzeBatch: self._analyze,
            m.Params: self._params,
            m.Outline: self._outline,
            m.FetchSlices: self._slices,
            m.FetchOptimizer: self._optimizer_state,
            m.AwaitSave: self._writer.report,
            m.Publish: self._writer.publish,
            m.Remove: self._remove,
            m.Flush: lambda session, request, _: done(request),
        }

    def _new_writer(self) -> SaveThread:
        return SaveThread()

    def transaction(self, session: Session, request: Any, payload: Any) -> Transaction:
        if type(request) is m.Save:
            return SaveTransaction(session, request, self._checkpoints, self._writer)
        if type(request) is m.SetParams:
            return assigning.SetParamsTransaction(session, payload, self._model, self._training)
        if type(request) is m.Restore:
            return RestoreTransaction(session, request, self._checkpoints)
        assert self._training is not None
        self._follow(request.settings, session)
        return StepTransaction(session, request, payload, self._training)

    def close(self) -> None:
        """Let go of every array now, since an `InProcess` rank's process goes on."""
        self._thread_settings.close()
        self._writer.close()
        if self.batcher is not None:
            self.batcher.close()
        if self.calls is not None and self.calls.pool is not None:
            self.calls.pool.close()
        vars(self).update(dict.fromkeys(vars(self)))

    @property
    def _placement(self) -> Placement:
        assert self._world.placement is not None
        return self._world.placement

    def _unwrap(self, payload: Payload, what: str) -> tuple[Any, ...]:
        """The code that the caller has shipped, followed by the data that came with it."""
        shipped, *rest = payloads.unpack_tree(payload, self._placement.device)
        payload.frames.clear()
        with blame(f"unpickling {what}"):
            is_here = isinstance(shipped, int)
            code = self._shelf[shipped] if is_here else pickling.loads_apart(*shipped)
        return code, *rest

    def _unwrap_layers(self, session: Session, payload: Payload) -> tuple[Any, ...]:
        (*code, graphs), *rest = self._unwrap(payload, "the layers")
        if graphs is not None and graphs.server is None:
            graphs.ask_caller = session.graphs.ask
        return code, *rest

    def _setup(self, session: Session, request: m.Setup, _: Any) -> Outgoing:
        if self._world.placement is None:  # else an interrupted recovery has begun again
            with blame("starting JAX", argument=True), session.recorder.span("load"):
                self._world.start(request, session.topology, session.gather_shards)
            self._placement.before_launch = session.barrier.wait
            self._thread_settings.enter_context(settings.applied_to_thread(request.settings))
            self._thread_settings.enter_context(jax.default_device(self._placement.device))
        session.comm.device = device = self._placement.device
        usable = memory.usable_bytes(device, request.ranks_on_host * request.devices)
        return done(request, (usable, device.platform))

    def _spawn(self, session: Session, request: m.Spawn, payload: Payload) -> Outgoing:
        (main,) = self._unwrap(payload, "the rank program")
        self.program = RankProgram(session)
        result = self.program.run(main, self._placement)
        sent = [session.comm.sent[rank] for rank in range(session.topology.size)]
        with blame("returning the rank program's result"):
            return done(request, (result, sent))

    def _measure(self, session: Session, request: m.Measure, payload: Payload) -> Outgoing:
        (partition, layers, _, config), example = self._unwrap_layers(session, payload)
        return warmup.measure(session, request, partition, layers, config, example, self._placement)

    def _load(self, session: Session, request: m.Load, payload: Payload) -> Outgoing:
        self._spare_memory(request.frugal)
        with session.recorder.span("load"):
            ((partition, layers, traced, self._config),) = self._unwrap_layers(session, payload)
            model = StageModel(session, request, partition, layers, traced, self._placement)
            self._model = model
        # An interrupted recovery loads a rank twice.
        self._training, self._checkpoints = None, StageCheckpointer(model)
        held = sum(getattr(array, "nbytes", 0) for array in model.weights.arrays)
        room = request.memory - held // self._placement.size
        if self._world.own_process and self._placement.device.platform == "cpu":
            memory.trim()
            if self._config is None:
                memory.use_huge_pages(model.weights.arrays)
            self._placement.ceiling = memory.Ceiling(room * len(self._placement.mesh.local_devices))
        self.calls = calls = CallRunner(model, session.stage, room)
        # Shards must launch the same programs, which they would choose at different moments.
        if request.max_batch > 1 and session.topology.shards == 1:
            self.batcher = Batcher(calls, session.topology.stages, request.max_batch)
        self.by_type |= {
            m.Infer: calls.infer,
            m.Release: calls.release,
            m.OpenPool: calls.open_pool,
        }
        return done(request, (model.summarize(), model.weights.fingerprints))

    def _finalize(self, session: Session, request: m.Finalize, payload: Payload) -> Outgoing:
        self._writer.wait()  # a recovery must not read a folder that an earlier save still changes
        if request.rounded:
            replication.copy_from_first(session, self._model.weights, request.rounded)
        self._model.finalize(session, payloads.unpack_tree(payload))
        if self._config is not None:
            self._training = self._training or Training(session, self._model, self._config)
            self._checkpoints.training = self._training
            if request.recovering:
                self._training.drop_optimizer_state(session)
            else:
                self._training.init_optimizer(session)
        return done(request)

    def _warm_up(self, session: Session, request: m.WarmUp, payload: Payload) -> Outgoing:
        self._follow(request.settings, session)
        answer = warmup.warm_up(self._model, self._training, session, request, payload)
        if self._world.own_process:
            memory.trim()
        return answer

    def _follow(self, settings: Sequence[Any], session: Session) -> None:
        own = self._model.partition.chunk_stages.index(session.stage)
        if settings and not self._is_frugal:
            self._spare_memory(ChunkSettings(*settings[own]).frugal)

    def _spare_memory(self, frugal: bool) -> None:
        """Once a plan has had no room for what the allocator keeps, it keeps nothing."""
        self._is_frugal |= frugal
        if self._is_frugal and self._world.own_process:
            memory.free_eagerly()
            memory.trim()

    def _analyze(self, session: Session, request: m.AnalyzeBatch, payload: Payload) -> Outgoing:
        assert self._training is not None
        return self._training.analyses.run(session, request, payload)

    def _params(self, session: Session, request: m.Params, _: Any) -> Outgoing:
        weights = self._model.weights
        by_layer = weights.states_on_host() if request.state else weights.params()
        return done(request, by_layer if session.shard == 0 else {})

    def _outline(self, session: Session, request: m.Outline, _: Any) -> Outgoing:
        return remote_arrays.send_outline(session, request, self._model.weights)

    def _slices(self, session: Session, request: m.FetchSlices, _: Any) -> Outgoing:
        return remote_arrays.send_slices(session, request, self._model.weights)

    def _optimizer_state(self, session: Session, request: m.FetchOptimizer, _: Any) -> Outgoing:
        assert self._training is not None
        return assigning.optimizer_state(session, request, self._training)

    def _remove(self, session: Session, request: m.Remove, _: Any) -> Outgoing:
        self._writer.wait()
        arguments.remove(request.folder)
        return done(request)
