"""Weights on their way to the ranks, and the optimizer's state on its way from them."""

from __future__ import annotations

from typing import Any

from pipeactor.controller.deployment import Deployment
from pipeactor.transport.codec.payload import Payload


def pack(deployment: Deployment, tree: Any) -> list[Payload]:
    raise NotImplementedError


async def optimizer_state(deployment: Deployment) -> Any:
    raise NotImplementedError
