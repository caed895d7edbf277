"""A rank's part in `set_params` and `optimizer_state`."""

from __future__ import annotations

from dataclasses import dataclass

from pipeactor.protocol import messages as m
from pipeactor.protocol.commit import Prepared
from pipeactor.protocol.events import Outgoing
from pipeactor.transport.codec.payload import Payload
from pipeactor.worker.session import Session
from pipeactor.worker.stage_model import StageModel
from pipeactor.worker.training import Training


@dataclass
class SetParamsTransaction:
    session: Session
    payload: Payload
    model: StageModel

    def prepare(self) -> Prepared:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        pass


def optimizer_state(session: Session, request: m.FetchOptimizer, training: Training) -> Outgoing:
    raise NotImplementedError
