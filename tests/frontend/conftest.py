import pytest

from pipeactor.frontend.traced.graph_server import GraphServer
from pipeactor.runtime.caller.deployment import Deployment
from pipeactor.transport.codec.payload import pack_tree


@pytest.fixture
def sent(monkeypatch):
    """The size of each shipment of code and weights, and of each graph, that a stage gets."""
    sizes = []

    def counting(method):
        def counted(*args):
            data = method(*args)
            sizes.append(pack_tree(data).nbytes)
            return data

        return counted

    monkeypatch.setattr(Deployment, "ship", counting(Deployment.ship))
    monkeypatch.setattr(GraphServer, "answer", counting(GraphServer.answer))
    return sizes
